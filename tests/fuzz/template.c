/* Sections: a chat template, and a chat request. */
#include "tests/chat/model.h"
#include "tests/fuzz/fuzz.h"

bool fuzz_one(fuzz_bytes input, errmsg *err) {
    static text_model model;
    if (!model.tok) model = text_model_load(FIXTURES "/tiny-hybrid");
    fuzz_bytes source = fuzz_next_section(&input);
    char *text = mem_copy(source.data, source.len);
    chat *c = chat_new(text, model.config, model.tok, err);
    json_t *request = json_loadb(input.data, input.len, JSON_ALLOW_NUL, NULL);
    chat_prompt prompt = {0};
    chat_error error;
    bool ok = c && (chat_encode(c, request, 1 << 16, &prompt, &error) || err_set(err, "%s", error.message.text));
    for (uint32_t i = 0; i < prompt.n_marks; i++)
        CHECK(prompt.marks[i] > (i ? prompt.marks[i - 1] : 0) && prompt.marks[i] <= prompt.ids.n);
    free(prompt.ids.at);
    json_decref(request);
    chat_free(c);
    free(text);
    return ok || err_prefix(err, FUZZ_NO_FILE);
}
