/* bench_chat MODEL_FOLDER TEMPLATE TEXT_FILE
 * CPU time from a parsed request to its ids, for conversations cut from the text, which repeats if it is short. */
#include "tests/chat/model.h"

#include <sys/resource.h>

typedef struct {
    buf text;
    size_t at;
} corpus;

/* About n_bytes, ending between characters. */
static json_t *next_text(corpus *source, size_t n_bytes) {
    buf text = {0};
    while (text.len < n_bytes || (source->text.data[source->at] & 0xc0) == 0x80) {
        buf_putc(&text, source->text.data[source->at]);
        source->at = (source->at + 1) % source->text.len;
    }
    json_t *string = json_stringn(text.data, text.len);
    CHECK(string);
    buf_free(&text);
    return string;
}

static json_t *conversation(corpus *source, size_t n_messages, size_t n_bytes) {
    json_t *messages = json_array();
    for (size_t i = 0; i < n_messages; i++)
        json_array_append_new(messages, json_pack("{ss so}", "role", i % 2 ? "assistant" : "user", "content",
                                                  next_text(source, n_bytes / n_messages)));
    return json_pack("{so}", "messages", messages);
}

/* Returns the number of tokens. */
static size_t time_request(const chat *c, json_t *request, double *best_ms) {
    size_t n_tokens = 0;
    for (int i = 0; i < 5; i++) {
        chat_prompt prompt;
        chat_error error;
        clock_t start = clock();
        require(chat_encode(c, request, 0, &prompt, &error), &error.message);
        double elapsed_ms = (double)(clock() - start) * 1e3 / CLOCKS_PER_SEC;
        if (!i || elapsed_ms < *best_ms) *best_ms = elapsed_ms;
        n_tokens = prompt.ids.n;
        free(prompt.ids.at);
    }
    json_decref(request);
    return n_tokens;
}

int main(int argc, char **argv) {
    if (argc != 4) {
        fprintf(stderr, "usage: %s MODEL_FOLDER TEMPLATE TEXT_FILE\n", argv[0]);
        return 2;
    }
    text_model model = text_model_load(argv[1]);
    chat *c = text_model_chat(&model, argv[2]);
    corpus source = {read_text("", argv[3]), 0};
    CHECK(source.text.len);
    double ms;
    size_t n_bytes_100k = 400000 * (size_t)100000 / time_request(c, conversation(&source, 201, 400000), &ms);
    const size_t shapes[][2] = {{1, n_bytes_100k / 100}, {201, n_bytes_100k}, {1001, 100000},
                                {10001, 1000000},        {99999, 10000000},   {1, 10000000}};
    printf("%9s %9s %9s %9s %9s\n", "messages", "bytes", "tokens", "best ms", "peak MiB");
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        source.at = 0;
        size_t n_tokens = time_request(c, conversation(&source, shapes[i][0], shapes[i][1]), &ms);
        struct rusage usage;
        getrusage(RUSAGE_SELF, &usage);
        printf("%9zu %9zu %9zu %9.2f %9ld\n", shapes[i][0], shapes[i][1], n_tokens, ms, usage.ru_maxrss / 1024);
    }
    buf_free(&source.text);
    chat_free(c);
    text_model_free(&model);
    return 0;
}
