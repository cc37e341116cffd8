/* Runs a fuzz target on each file named, without libFuzzer. Fails if the readers refuse any. */
#include "common/file.h"
#include "tests/fuzz/fuzz.h"

#include <stdio.h>

int main(int argc, char **argv) {
    int status = 0;
    for (int i = 1; i < argc; i++) {
        buf input = {0};
        errmsg err = {""};
        if (!file_read(argv[i], FUZZ_MAX_FILE_BYTES, &input, &err) || !fuzz_run(input.data, input.len, &err)) {
            fprintf(stderr, "%s: %s\n", argv[i], err.text);
            status = 1;
        }
        buf_free(&input);
    }
    return status;
}
