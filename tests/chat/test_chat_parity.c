/* test_chat_parity [CONVERSATIONS_JSON]
 * The ids of seeded conversations against those of transformers, as one test for each template. */
#include "tests/chat/model.h"
#include "tests/test.h"

#include <openssl/sha.h>
#include <string.h>

static json_t *fixture;
static text_model model;

static char *resolve(const json_t *path) {
    return mem_printf("%s%s", json_string_value(path)[0] == '/' ? "" : FIXTURES "/", json_string_value(path));
}

/* A null hash means that transformers fails. */
static bool agrees(const chat *c, const json_t *request, const char *expected) {
    chat_prompt prompt;
    chat_error error;
    if (!chat_encode(c, request, 0, &prompt, &error)) {
        if (expected) print_error("%s: %s\n", error.field, error.message.text);
        return !expected;
    }
    uint8_t digest[SHA256_DIGEST_LENGTH];
    SHA256((const uint8_t *)prompt.ids.at, prompt.ids.n * sizeof *prompt.ids.at, digest);
    free(prompt.ids.at);
    char hash[13];
    for (size_t i = 0; i < sizeof hash / 2; i++) snprintf(hash + 2 * i, 3, "%02x", digest[i]);
    return expected && strcmp(hash, expected) == 0;
}

static bool uses_tools(const json_t *request) {
    size_t i;
    json_t *message;
    json_array_foreach(json_object_get(request, "messages"), i, message) {
        if (json_array_size(json_object_get(message, "tool_calls")) ||
            !strcmp(json_string_value(json_object_get(message, "role")), "tool"))
            return true;
    }
    return json_array_size(json_object_get(request, "tools"));
}

/* Where a template knows nothing of tools, transformers loses them or fails, and we write them into the text. */
static void template_agrees(void **state) {
    size_t column = *(size_t *)*state, i, n_wrong = 0;
    char *path = resolve(json_array_get(json_object_get(fixture, "templates"), column));
    chat *c = file_exists(path) ? text_model_chat(&model, path) : NULL;
    buf source = c ? read_text("", path) : (buf){0};
    bool has_tools = c && strstr(source.data, "tool");
    buf_free(&source);
    free(path);
    if (!c) skip();
    json_t *cases = json_object_get(fixture, "cases"), *item;
    assert_true(json_array_size(cases) > 0);
    json_array_foreach(cases, i, item) {
        if (!has_tools && uses_tools(json_object_get(item, "request"))) continue;
        const char *expected = json_string_value(json_array_get(json_object_get(item, "hashes"), column));
        if (!agrees(c, json_object_get(item, "request"), expected) && n_wrong++ < 3)
            print_error("conversation %zu differs%s\n", i, expected ? "" : ": transformers fails");
    }
    chat_free(c);
    assert_int_equal(n_wrong, 0);
}

int main(int argc, char **argv) {
    fixture = json_load_file(argc > 1 ? argv[1] : FIXTURES "/chat/conversations.json", JSON_ALLOW_NUL, NULL);
    CHECK(fixture);
    char *folder = resolve(json_object_get(fixture, "model"));
    model = text_model_load(folder);
    free(folder);

    size_t column;
    int n_failed = 0;
    json_t *path;
    json_array_foreach(json_object_get(fixture, "templates"), column, path) {
        const struct CMUnitTest tests[] = {
            {.name = json_string_value(path), .test_func = template_agrees, .initial_state = &column}};
        n_failed += cmocka_run_group_tests(tests, NULL, NULL);
    }
    text_model_free(&model);
    json_decref(fixture);
    return n_failed > 0;
}
