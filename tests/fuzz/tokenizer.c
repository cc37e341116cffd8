/* Sections: tokenizer.json, tokenizer_config.json, and a text. */
#include "tests/fuzz/fuzz.h"

bool fuzz_one(fuzz_bytes input, errmsg *err) {
    fuzz_bytes json = fuzz_next_section(&input), config = fuzz_next_section(&input);
    return fuzz_tokenize(json, config, input, err);
}
