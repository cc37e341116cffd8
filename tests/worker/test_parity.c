/* The whole model against transformers in FP32, over the whole vocabulary.
 *   test_parity [cpu|cuda]                        the tiny models
 *   test_parity reference                         the quantised ones, with no rounding of activations
 *   test_parity cpu|cuda FOLDER REFERENCE_FILE    any checkpoint; tests/tools/make_fixtures.py writes the reference */
#include "common/util.h"
#include "model/checkpoint/gguf.h"
#include "model/checkpoint/safetensors.h"
#include "tests/test.h"
#include "tests/worker/harness.h"

#include <math.h>
#include <stdio.h>

typedef struct {
    const char *folder, *reference;
} subject;

/* CUDA rounds activations to BF16, and for quantised weights the CPU rounds them to 8 bits. Then a lead of less than
 * `tie` may be lost. */
static bool rounds_activations;
static double max_kl(void) { return rounds_activations ? 1e-2 : 1e-5; }
static float tie(void) { return rounds_activations ? 0.25f : 1e-4f; }

static void *read_tensor(const safetensors *set, const char *name, uint32_t *n_rows) {
    const tensor *t = safetensors_find(set, name);
    CHECK(t);
    *n_rows = (uint32_t)t->shape[0];
    return mem_copy(t->data, t->n_bytes);
}

static uint32_t argmax(const float *x, uint32_t n) {
    uint32_t best = 0;
    for (uint32_t i = 1; i < n; i++)
        if (x[i] > x[best]) best = i;
    return best;
}

static double log_sum_exp(const float *x, uint32_t n) {
    double top = x[argmax(x, n)], sum = 0;
    for (uint32_t i = 0; i < n; i++) sum += exp(x[i] - top);
    return top + log(sum);
}

static double kl_divergence(const float *p, const float *q, uint32_t n) {
    double log_p = log_sum_exp(p, n), log_q = log_sum_exp(q, n), sum = 0;
    for (uint32_t i = 0; i < n; i++) sum += exp(p[i] - log_p) * ((p[i] - log_p) - (q[i] - log_q));
    return sum;
}

static double compare_logits(rig *r, const safetensors *reference, const uint32_t *tokens) {
    uint32_t n_positions, n_vocab = engine_card(r->engine)->n_vocab;
    uint32_t *positions = read_tensor(reference, "positions", &n_positions);
    float *all = read_tensor(reference, "logits", &n_positions), *ours = mem_zalloc(n_vocab, sizeof *ours);
    double worst = 0;
    for (uint32_t i = 0; i < n_positions; i++) {
        const float *theirs = all + (size_t)i * n_vocab;
        job j;
        errmsg err;
        job_init(&j, tokens, positions[i] + 1, 1);
        rig_run(r, &j, 1);
        assert_true(engine_read_logits(r->engine, 0, ours, &err));
        double kl = kl_divergence(theirs, ours, n_vocab);
        if (!(kl <= max_kl())) fail_msg("KL is %g at position %u", kl, positions[i]);
        assert_true(theirs[argmax(theirs, n_vocab)] - theirs[argmax(ours, n_vocab)] <= tie());
        worst = MAX(worst, kl);
        job_free(&j);
    }
    free(positions);
    free(all);
    free(ours);
    return worst;
}

/* After a tie that went the other way, decoding goes on from the reference's token. Returns how many did. */
static int compare_greedy(rig *r, const safetensors *reference, const id_vec *tokens, uint32_t n_prompt) {
    uint32_t n_greedy;
    float *margin = read_tensor(reference, "margin", &n_greedy);
    int n_ties = 0;
    for (uint32_t at = n_prompt; at < tokens->n; at++) {
        job j;
        job_init(&j, tokens->at, at, (uint32_t)tokens->n - at);
        rig_submit(r, &j);
        while (at < tokens->n && (at < j.tokens.n || rig_step(r)) &&
               (at >= j.tokens.n || j.tokens.at[at] == tokens->at[at]))
            at += at < j.tokens.n;
        if (at < tokens->n && margin[at - n_prompt] > tie())
            fail_msg("greedy token %u differs, and the reference leads by %g", at - n_prompt, margin[at - n_prompt]);
        n_ties += at < tokens->n;
        engine_cancel_all(r->engine);
        job_free(&j);
    }
    free(margin);
    return n_ties;
}

static void matches_transformers(void **state) {
    const subject *s = *state;
    errmsg err;
    safetensors *reference = safetensors_open_file(s->reference, &err);
    if (!reference) fail_msg("%s", err.text);
    uint32_t n_prompt, n_greedy;
    id_vec tokens = {.at = read_tensor(reference, "prompt", &n_prompt)};
    uint32_t *greedy = read_tensor(reference, "greedy", &n_greedy);
    tokens.n = tokens.cap = n_prompt;
    for (uint32_t i = 0; i < n_greedy; i++) vec_push(&tokens, greedy[i]);

    model_config model;
    assert_true(model_config_read(&model, s->folder, &err));
    rounds_activations =
        !harness_on_cpu() || ((model.quant.method || gguf_is_path(s->folder)) && !harness_on_reference());
    rig r;
    worker_config config = rig_config(s->folder);
    config.pool_bytes = 0;
    config.speculation = SPECULATION_OFF;
    rig_start(&r, config);
    double kl = compare_logits(&r, reference, tokens.at);
    int n_ties = compare_greedy(&r, reference, &tokens, n_prompt);
    printf("%s: largest KL %.2g; %u greedy tokens equal but for %d ties\n", r.dev.info.name, kl, n_greedy, n_ties);
    rig_stop(&r);
    free(tokens.at);
    free(greedy);
    safetensors_close(reference);
}

#define TINY(name) SUBJECT(name, "")
#define GGUF(name, file) SUBJECT(name, "/" file)
#define SUBJECT(name, file)                                                                                            \
    {                                                                                                                  \
        name, matches_transformers, NULL, NULL, &(subject) {                                                           \
            FIXTURES "/" name file, FIXTURES "/" name "/reference.safetensors"                                         \
        }                                                                                                              \
    }

int main(int argc, char **argv) {
    harness_choose_device(argc, argv);
    if (argc == 4) {
        const struct CMUnitTest given[] = {{argv[2], matches_transformers, NULL, NULL, &(subject){argv[2], argv[3]}}};
        return cmocka_run_group_tests(given, NULL, NULL);
    }
    const struct CMUnitTest tiny[] = {TINY("tiny-hybrid"), TINY("tiny-qwen3"), TINY("tiny-llama"), TINY("tiny-yarn")};
    const struct CMUnitTest packed[] = {TINY("quantised/fp8"),
                                        TINY("quantised/gptq"),
                                        TINY("quantised/gptq-zeros"),
                                        TINY("quantised/gptq-v2-rows"),
                                        TINY("quantised/awq"),
                                        TINY("quantised/compressed"),
                                        TINY("quantised/compressed-zeros"),
                                        GGUF("tiny-gguf-hybrid", "model.gguf"),
                                        GGUF("tiny-gguf-qwen3", "model.gguf"),
                                        GGUF("tiny-gguf-llama", "model-00001-of-00002.gguf")};
    if (harness_on_reference()) return cmocka_run_group_tests(packed, NULL, NULL);
    return cmocka_run_group_tests(tiny, NULL, NULL) +
           (harness_on_cpu() ? cmocka_run_group_tests(packed, NULL, NULL) : 0);
}
