#include "worker/request/vocabulary.h"

#include "common/util.h"

#include <pthread.h>

/* The tokenizer and the index peak at 170 bytes a token for a vocabulary of 248,000. */
enum { BYTES_PER_TOKEN = 256, CACHED_MASKS = 2048 };

struct vocabulary {
    const model_texts *texts;
    uint32_t n_vocab;
    pthread_t thread;
    bool joined;

    tokenizer *tokenizer;
    matcher_index *index;
    errmsg problem;
};

static size_t cache_bytes(uint32_t n_vocab) { return (size_t)CACHED_MASKS * DIV_UP(n_vocab, 8); }

uint64_t vocabulary_bytes(uint32_t n_vocab) {
    return (uint64_t)n_vocab * BYTES_PER_TOKEN + cache_bytes(n_vocab) + MATCHER_STORE_BYTES + MATCHER_CALL_BYTES;
}

static void *build(void *context) {
    vocabulary *v = context;
    const buf *json = &v->texts->tokenizer, *config = &v->texts->tokenizer_config;
    if (!json->len) {
        err_set(&v->problem, "it has no tokenizer");
        return NULL;
    }
    v->tokenizer = tokenizer_new(json->data, json->len, config->len ? config->data : NULL, config->len, &v->problem);
    if (v->tokenizer) v->index = matcher_index_new(v->tokenizer, v->n_vocab, cache_bytes(v->n_vocab));
    return NULL;
}

vocabulary *vocabulary_new(const model_texts *texts, uint32_t n_vocab) {
    vocabulary *v = mem_zalloc(1, sizeof *v);
    *v = (vocabulary){.texts = texts, .n_vocab = n_vocab};
    CHECK(!pthread_create(&v->thread, NULL, build, v));
    return v;
}

matcher_index *vocabulary_index(vocabulary *v, errmsg *err) {
    if (!v->joined) pthread_join(v->thread, NULL);
    v->joined = true;
    if (!v->index && err) err_set(err, "this model cannot follow a grammar: %s", v->problem.text);
    return v->index;
}

void vocabulary_free(vocabulary *v) {
    if (!v) return;
    matcher_index_free(vocabulary_index(v, NULL));
    tokenizer_free(v->tokenizer);
    free(v);
}
