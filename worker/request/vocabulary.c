#include "worker/request/vocabulary.h"

#include <pthread.h>

struct vocabulary {
    const model_texts *texts;
    uint32_t n_vocab;
    pthread_t thread;
    bool joined;

    tokenizer *tokenizer;
    matcher_index *index;
    errmsg problem;
};

static void *build(void *context) {
    vocabulary *v = context;
    const buf *json = &v->texts->tokenizer, *config = &v->texts->tokenizer_config;
    if (!json->len) {
        err_set(&v->problem, "it has no tokenizer");
        return NULL;
    }
    v->tokenizer = tokenizer_new(json->data, json->len, config->len ? config->data : NULL, config->len, &v->problem);
    if (v->tokenizer) v->index = matcher_index_new(v->tokenizer, v->n_vocab, VOCABULARY_CACHE_BYTES);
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
