/* The adaptive policy on made-up devices with a made-up clock, against no speculation and against every fixed depth;
 * and the drafter that copies from the context. */
#include "common/util.h"
#include "tests/test.h"
#include "worker/speculation/shortlist.h"
#include "worker/speculation/speculation.h"

#include <math.h>
#include <stdio.h>

enum { MAX_SEQS = 32, N_STEPS = 600, VOCAB = 100000 };

/* A step takes the longer of the weights' stream and the rows' arithmetic, plus each sequence's own traffic. In ms. */
typedef struct {
    const char *name;
    double stream, row, seq, draft_stream, draft_row;
    bool watched;
} machine;

static const machine machines[] = {
    {"BF16 on a CPU", 46, 8, 1.2, 5, 1, true},
    {"4 bits on a CPU", 16, 3.5, 1.2, 5, 1, true},
    {"a long context on a CPU", 0, 30, 40, 7, 4, true},
    {"a GPU", 17, 0.09, 0.1, 0.5, 0.002, false},
};

typedef struct {
    double acceptance; /* The mean chance that a draft is right, given that those before it are. */
    double repeats;    /* The chance that a step begins to copy 40 earlier tokens. */
} text;

typedef struct {
    sched_request request;
    request_drafts drafts;
    id_vec truth;
} stream;

static double uniform(uint64_t *rng) { return (rng_signed(rng) + 1) / 2; }

static void write_truth(stream *s, text t, uint64_t *rng) {
    while (s->truth.n < 100 + (N_STEPS + 2) * (OP_MAX_DRAFTS + 1)) {
        size_t from = s->truth.n > 60 && uniform(rng) < t.repeats ? rng_below(rng, (uint32_t)s->truth.n - 40) + 1 : 0;
        for (size_t i = 0; from && i < 40; i++) {
            uint32_t token = s->truth.at[from - 1 + i];
            vec_push(&s->truth, token);
        }
        vec_push(&s->truth, rng_below(rng, VOCAB));
    }
    for (int i = 0; i < 100; i++) vec_push(&s->request.tokens, s->truth.at[i]);
}

static void verify(stream *s, sched_item *item) {
    id_vec *tokens = &s->request.tokens;
    *item = (sched_item){.request = &s->request, .position = (uint32_t)tokens->n - 1, .samples = true};
    item->n_drafts = s->request.n_drafts;
    item->n_rows = 1 + item->n_drafts;
    s->request.n_drafts = 0;
    for (bool more = true; more; item->n_tokens++) {
        uint32_t token = s->truth.at[tokens->n];
        more = item->n_tokens < item->n_drafts && s->drafts.chosen.tokens[item->n_tokens] == token;
        item->tokens[item->n_tokens] = (int32_t)token;
        vec_push(tokens, token);
    }
}

/* The head knows roughly how sure it is. */
static void draft(const stream *s, text t, op_outcome *outcome, uint64_t *rng) {
    double chance = t.acceptance + fmin(t.acceptance, 1 - t.acceptance) * rng_signed(rng);
    uint32_t token = s->truth.at[s->request.tokens.n + outcome->n_drafted];
    outcome->drafts[outcome->n_drafted] = token + (uniform(rng) >= chance);
    outcome->logprobs[outcome->n_drafted++] = logf((float)(0.2 + 0.7 * chance));
}

/* Tokens per millisecond. A depth of 0 adapts. */
static double rate(const machine *m, text t, int n, int fixed_depth) {
    uint64_t rng = 7;
    speculation *policy =
        speculation_new(&(speculation_config){fixed_depth, fixed_depth ? fixed_depth : OP_MAX_CHAIN, 64, NULL});
    stream streams[MAX_SEQS] = {0};
    request_drafts *drafts[MAX_SEQS];
    for (int i = 0; i < n; i++) write_truth(&streams[i], t, &rng), drafts[i] = &streams[i].drafts;
    double total_ms = 0, n_tokens = 0;
    for (int step = 0; step < N_STEPS; step++) {
        sched_item items[MAX_SEQS];
        op_outcome outcomes[MAX_SEQS] = {0};
        sched_batch plan = {.items = items, .n_items = n};
        for (int i = 0; i < n; i++) {
            verify(&streams[i], &items[i]);
            plan.n_rows += items[i].n_rows;
            plan.n_draft_rows += items[i].n_drafts;
            n_tokens += items[i].n_tokens;
        }
        int depth = speculation_depth(policy, &plan, drafts, m->watched), n_passes = 0;
        for (; n_passes < depth && (!n_passes || !m->watched || speculation_go_on(policy, &plan, drafts, outcomes));
             n_passes++)
            for (int i = 0; i < n; i++) draft(&streams[i], t, &outcomes[i], &rng);
        double noise = 1 + 0.05 * rng_signed(&rng) + (rng_below(&rng, 100) ? 0 : 1);
        double passes_ms = n_passes * fmax(m->draft_stream, n * m->draft_row);
        double ms = fmax(m->stream, plan.n_rows * m->row) + n * m->seq + passes_ms;
        outcomes[0].drafted_ns = (uint64_t)(passes_ms * noise * 1e6);
        speculation_next(policy, &plan, drafts, outcomes, n_passes, (uint64_t)(ms * noise * 1e6));
        total_ms += ms;
    }
    for (stream *s = streams; s < streams + n; s++)
        free(s->truth.at), free(s->request.tokens.at), request_drafts_free(&s->drafts);
    speculation_free(policy);
    return n_tokens / total_ms;
}

TEST(auto_is_never_much_slower_than_off_and_is_near_the_best_fixed_depth) {
    static const text texts[] = {{0, 0}, {0.3, 0}, {0.77, 0}, {0.77, 0.03}};
    int n_bad = 0;
    for (const machine *m = machines; m < machines + COUNT_OF(machines); m++)
        for (const text *t = texts; t < texts + COUNT_OF(texts); t++)
            for (const int *n = (const int[]){1, 8, 32, 0}; *n; n++) {
                double off = *n / (fmax(m->stream, *n * m->row) + *n * m->seq), fixed = 0,
                       adaptive = rate(m, *t, *n, 0);
                for (const int *depth = (const int[]){1, 2, 4, 7, 0}; *depth; depth++)
                    fixed = fmax(fixed, rate(m, *t, *n, *depth));
                if (adaptive >= 0.98 * off && adaptive >= 0.93 * fixed) continue;
                printf("%s, c%d, acceptance %.2f, repeats %.2f: auto %.3f, best fixed depth %.3f times off\n", m->name,
                       *n, t->acceptance, t->repeats, adaptive / off, fixed / off);
                n_bad++;
            }
    assert_int_equal(n_bad, 0);
}

static proposal copy(const uint32_t *tokens, size_t n) {
    proposal p = {0};
    void *memory = NULL;
    draft_from_context(&(id_vec){(uint32_t *)tokens, n, n}, NULL, &memory, &p);
    free(memory);
    return p;
}

TEST(the_context_drafter_follows_the_longest_match_and_repeats_a_cycle) {
    static const uint32_t fresh[] = {1, 2, 3, 4}, cycle[] = {9, 1, 2, 3, 1, 2};
    static const uint32_t rivals[] = {1, 2, 3, 4, 5, 6, 7, 8, 50, 51, 7, 8, 60, 1, 2, 3, 4, 5, 6, 7, 8};
    assert_int_equal(copy(fresh, COUNT_OF(fresh)).n, 0);
    assert_int_equal(copy(fresh, 1).n, 0);
    proposal weak = copy(cycle, COUNT_OF(cycle)), strong = copy(rivals, COUNT_OF(rivals));
    assert_int_equal(weak.n, OP_MAX_DRAFTS);
    for (int j = 0; j < weak.n; j++) assert_int_equal(weak.tokens[j], (j + 2) % 3 + 1);
    assert_memory_equal(strong.tokens, rivals + 8, 13 * sizeof *rivals);
    assert_true(strong.confidence[0] > weak.confidence[0]);
}

TEST(the_shortlist_keeps_what_is_in_use_and_stays_short) {
    enum { FIRST = SHORTLIST_COMMON - 4 * OP_ALIGN, N_RUNS = 10000 };
    static uint8_t runs[N_RUNS];
    shortlist s = shortlist_make(runs, FIRST, N_RUNS * OP_ALIGN - 3);
    uint32_t others[] = {FIRST - 1, FIRST + N_RUNS * OP_ALIGN, FIRST}, favourite = FIRST + 77 * OP_ALIGN;
    assert_false(shortlist_note(&s, others, COUNT_OF(others)));
    for (uint32_t run = 100; run < N_RUNS; run++) {
        uint32_t token = FIRST + run * OP_ALIGN + run % OP_ALIGN;
        assert_true(shortlist_note(&s, &token, 1));
        if (run % 100 == 0) shortlist_note(&s, &favourite, 1);
        assert_true(runs[run] && runs[MAX(100, (int)run - 900)] && runs[77] && runs[0] && runs[3] && !runs[4]);
    }
    int n_listed = 0;
    for (int run = 0; run < N_RUNS; run++) n_listed += runs[run] != 0;
    assert_in_range(n_listed, SHORTLIST_RECENT_RUNS, 4 + 2 * SHORTLIST_RECENT_RUNS);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_shortlist_keeps_what_is_in_use_and_stays_short),
        cmocka_unit_test(auto_is_never_much_slower_than_off_and_is_near_the_best_fixed_depth),
        cmocka_unit_test(the_context_drafter_follows_the_longest_match_and_repeats_a_cycle),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
