/* `--speculation auto` on simulated devices with a simulated clock, against no speculation and against fixed depths.
 * Also n-gram lookup and the MTP head's shortlist. */
#include "common/util.h"
#include "tests/test.h"
#include "worker/speculation/costs.h"
#include "worker/speculation/shortlist.h"
#include "worker/speculation/speculation.h"

#include <math.h>
#include <stdio.h>

enum { MAX_SEQS = 32, VOCAB = 100000, FEW_WORDS = 12 };

/* A step takes the longer of streaming the weights and the rows' arithmetic, plus each sequence's own memory traffic.
 * Times are in milliseconds. */
typedef struct {
    const char *name;
    double stream, row, seq;
    double draft_stream, draft_row; /* The same for one pass of the device drafter, */
    int drafts_per_pass;            /* of which there is none if this is 0. */
    bool pass_by_pass;
    bool stepwise; /* The drafter is a model of its own, which must read every token before it drafts. */
    /* In a mixture, a step also streams every expert that any row chooses. */
    double experts_stream; /* For all of them. */
    double chosen;         /* The share of the experts that one row chooses. */
    double kinship;        /* How much less a draft adds to those than another sequence's row does. */
} machine;

static const machine machines[] = {
    {"BF16 on a CPU", 46, 8, 1.2, 5, 1, 1, .pass_by_pass = true},
    {"4 bits on a CPU", 16, 3.5, 1.2, 5, 1, 1, .pass_by_pass = true},
    {"a long context on a CPU", 0, 30, 40, 7, 4, 1, .pass_by_pass = true},
    {"a GPU", 17, 0.09, 0.1, 0.5, 0.002, 1, .pass_by_pass = false},
    {"a GPU that drafts a block in one pass", 17, 0.09, 0.1, 2, 0.02, OP_MAX_CHAIN, .pass_by_pass = false},
    {"a CPU that drafts a block in one pass", 30, 7.5, 2, 9, 7.5, OP_MAX_CHAIN, .pass_by_pass = true},
    {"a draft model on a CPU", 20, 3, 0.5, 1.5, 0.25, 1, .stepwise = true},
    {"a draft model on a GPU", 17, 0.09, 0.1, 0.8, 0.003, 1, .stepwise = true},
    {"8 of 32 experts on a CPU, with no head", 3, 1.6, 0.2, 0, 0, 0, true, .experts_stream = 30, 8.0 / 32, 0.3},
    {"8 of 256 experts on a CPU", 50, 14, 2, 6, 1.5, 1, true, .experts_stream = 850, 8.0 / 256, 0},
    {"8 of 256 experts on a CPU, with drafts that choose alike", 50, 14, 2, 6, 1.5, 1, true, .experts_stream = 850,
     8.0 / 256, 0.6},
    {"8 of 256 experts on a GPU", 1.5, 0.01, 0.02, 0.2, 0.002, 1, false, .experts_stream = 10, 8.0 / 256, 0.3},
};

static double step_ms(const machine *m, int n_seqs, int n_drafts) {
    double woken = 1 - pow(1 - m->chosen, n_seqs + (1 - m->kinship) * n_drafts);
    return fmax(m->stream + woken * m->experts_stream, (n_seqs + n_drafts) * m->row) + n_seqs * m->seq;
}

typedef struct {
    double acceptance; /* The mean chance that a draft is right, given that those before it are. */
    double repeats;    /* The chance that a step begins to copy 40 earlier tokens. */
    /* If it is not 0, the text has few words, and this is the chance that a word is followed by its usual successor.
     * N-gram lookup then always has a proposal, which is seldom right. */
    double habit;
    bool bluffs; /* The drafter claims to be sure of every draft. */
} text;

typedef struct {
    sched_request request;
    request_drafts drafts;
    id_vec truth;
    size_t n_read; /* By a stepwise drafter. */
} stream;

static double uniform(uint64_t *rng) { return (rng_signed(rng) + 1) / 2; }

static void write_truth(stream *s, text t, int n_steps, uint64_t *rng) {
    while (s->truth.n < 100u + (n_steps + 2) * (OP_MAX_DRAFTS + 1)) {
        size_t from = s->truth.n > 60 && uniform(rng) < t.repeats ? rng_below(rng, (uint32_t)s->truth.n - 40) + 1 : 0;
        for (size_t i = 0; from && i < 40; i++) {
            uint32_t token = s->truth.at[from - 1 + i];
            vec_push(&s->truth, token);
        }
        uint32_t token = rng_below(rng, t.habit ? FEW_WORDS : VOCAB);
        if (t.habit && s->truth.n && uniform(rng) < t.habit) token = (s->truth.at[s->truth.n - 1] + 1) % FEW_WORDS;
        vec_push(&s->truth, token);
    }
    for (int i = 0; i < 100; i++) vec_push(&s->request.tokens, s->truth.at[i]);
    s->drafts.n_prompt = (uint32_t)s->request.tokens.n;
    s->request.max_length = (uint32_t)s->truth.n;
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
    outcome->logprobs[outcome->n_drafted++] = t.bluffs ? 0 : logf((float)(0.2 + 0.7 * chance));
}

/* ---- A stepwise drafter ---- */

typedef struct {
    const machine *machine;
    text text;
    uint64_t *rng;
    double ms; /* Of all its passes. */
} draft_model;

static stream *stream_of(const draft_job *job) {
    return (stream *)((char *)job->in.tokens - offsetof(stream, request.tokens));
}

static uint32_t count_unread(const void *self UNUSED, const draft_job *job) {
    return (uint32_t)MIN(job->in.tokens->n - stream_of(job)->n_read, 1024);
}

static uint64_t pass(void *self, const draft_job *jobs, int n_jobs) {
    draft_model *model = self;
    uint32_t n_rows = 0;
    for (const draft_job *job = jobs; job < jobs + n_jobs; job++) {
        proposal *p = job->proposal;
        n_rows += p->n ? 1 : count_unread(self, job);
        stream_of(job)->n_read = job->in.tokens->n;
        op_outcome outcome = {.n_drafted = p->n};
        draft(stream_of(job), model->text, &outcome, model->rng);
        propose_device_drafts(&(draft_input){.outcome = &outcome}, NULL, p);
    }
    double ms = fmax(model->machine->draft_stream, n_rows * model->machine->draft_row);
    model->ms += ms;
    return (uint64_t)(ms * 1e6);
}

/* ---- A run ---- */

/* The number of sequences, which moves between the bounds as requests come and go. */
typedef struct {
    int fewest, most;
    int first_stall; /* If it is not 0, another process stalls some steps from this one on. */
    int n_steps;     /* 0 for enough to even out the luck. */
} traffic;

/* A step of nothing but prompt rows. */
static void read_prompt(speculation *policy, const machine *m, int n_rows, double noise) {
    sched_batch plan = {.items = &(sched_item){.n_rows = n_rows}, .n_items = 1, .n_rows = n_rows};
    request_drafts *drafts[] = {&(request_drafts){.n_prompt = n_rows + 1}};
    assert_int_equal(speculation_passes(policy, &plan, drafts, m->pass_by_pass), 0);
    speculation_next(policy, &plan, drafts, &(op_outcome){0}, 0, (uint64_t)(step_ms(m, 1, n_rows - 1) * noise * 1e6));
}

/* Returns the speed over that without speculation. A depth of 0 adapts. */
static double speed_up(const machine *m, text t, traffic load, int fixed_depth) {
    uint64_t rng = 7, arrivals = 11;
    device_drafter on_device = {.drafts_per_pass = m->drafts_per_pass};
    drafter head = {"a simulated head", propose_device_drafts, NULL, &on_device, NULL};
    drafter_set with_head = {2, {&head, &drafter_ngram}, .on_device = &on_device};
    drafter_set without = {.n = 1, .at = {&drafter_ngram}};
    draft_model model = {m, t, &rng, 0};
    stepwise_drafter stepwise = {.count_unread = count_unread, .pass = pass};
    drafter own = {.name = "a simulated model", .stepwise = &stepwise};
    drafter_set with_model = {
        2, {&own, &drafter_ngram}, .stepwise = &stepwise, .stepwise_needs.capacity.max_seqs = MAX_SEQS, .self = &model};
    drafter_set drafters = m->stepwise ? with_model : m->drafts_per_pass ? with_head : without;
    speculation *policy = speculation_new(&(speculation_config){drafters, fixed_depth, 64});
    int n_steps = load.n_steps     ? load.n_steps
                  : load.most == 1 ? 2400
                                   : 600; /* One sequence's luck is slow to even out. */
    stream streams[MAX_SEQS] = {0};
    request_drafts *drafts[MAX_SEQS];
    for (int i = 0; i < load.most; i++) write_truth(&streams[i], t, n_steps, &rng), drafts[i] = &streams[i].drafts;
    read_prompt(policy, m, 256, 1.02); /* A long prompt need not have the cheapest rows. */
    read_prompt(policy, m, 24, 0.98);
    double total_ms = 0, plain_ms = 0;
    for (int step = 0, n = load.fewest; step < n_steps; step++) {
        if (!rng_below(&arrivals, 16)) n = load.fewest + (int)rng_below(&arrivals, load.most - load.fewest + 1);
        for (int i = n; i < load.most; i++) streams[i].request.n_drafts = 0;
        sched_item items[MAX_SEQS];
        op_outcome outcomes[MAX_SEQS] = {0};
        sched_batch plan = {.items = items, .n_items = n};
        for (int i = 0; i < n; i++) {
            verify(&streams[i], &items[i]);
            plan.n_rows += items[i].n_rows;
            plan.n_draft_rows += items[i].n_drafts;
            plain_ms += items[i].n_tokens * step_ms(m, n, 0) / n;
        }
        int max_passes = speculation_passes(policy, &plan, drafts, m->pass_by_pass), n_passes = 0;
        for (; n_passes < max_passes; n_passes++) {
            if (n_passes && m->pass_by_pass && !speculation_go_on(policy, &plan, drafts, outcomes)) break;
            for (int i = 0; i < n * m->drafts_per_pass; i++) draft(&streams[i % n], t, &outcomes[i % n], &rng);
        }
        double noise = 1 + 0.05 * rng_signed(&rng) + (rng_below(&rng, 100) ? 0 : 1);
        if (load.first_stall && step >= load.first_stall && step < load.first_stall + 3) noise = 2.5;
        double passes_ms = n_passes * fmax(m->draft_stream, n * m->draft_row);
        double ms = step_ms(m, n, (int)plan.n_draft_rows) + passes_ms;
        outcomes[0].drafted_ns = (uint64_t)(passes_ms * noise * 1e6);
        speculation_next(policy, &plan, drafts, outcomes, n_passes, (uint64_t)(ms * noise * 1e6));
        total_ms += ms;
    }
    for (stream *s = streams; s < streams + load.most; s++)
        free(s->truth.at), free(s->request.tokens.at), request_drafts_free(&s->drafts);
    speculation_free(policy);
    return plain_ms / (total_ms + model.ms);
}

static double best_fixed_speed_up(const machine *m, text t, traffic load) {
    double best = 0;
    for (const int *depth = (const int[]){1, 2, 4, 7, 0}; *depth; depth++)
        best = fmax(best, speed_up(m, t, load, *depth));
    return best;
}

TEST(auto_is_never_much_slower_than_off_and_is_near_the_best_fixed_depth) {
    static const text texts[] = {{.acceptance = 0},       {.acceptance = 0.3}, {.acceptance = 0.77},
                                 {0.77, .repeats = 0.03}, {.habit = 0.1},      {.habit = 0.5}};
    static const traffic loads[] = {{1, 1, 0, 0}, {8, 8, 0, 0}, {32, 32, 0, 0}, {1, 12, 0, 0}};
    int n_bad = 0;
    for (const machine *m = machines; m < machines + COUNT_OF(machines); m++)
        for (const text *t = texts; t < texts + COUNT_OF(texts); t++)
            for (const traffic *load = loads; load < loads + COUNT_OF(loads); load++) {
                double adaptive = speed_up(m, *t, *load, 0), fixed = t->habit ? 0 : best_fixed_speed_up(m, *t, *load);
                /* A draft must beat its cost by a margin, which gives up more where rows are as dear as a mixture's. */
                if (adaptive >= 0.98 && adaptive >= (m->chosen ? 0.9 : 0.93) * fixed) continue;
                printf("%s, c%d to c%d, text %d: auto %.3f, best fixed depth %.3f times off\n", m->name, load->fewest,
                       load->most, (int)(t - texts), adaptive, fixed);
                n_bad++;
            }
    assert_int_equal(n_bad, 0);
}

/* What it costs to learn that drafts do not pay must not show in a short benchmark of a new server: one reply for
 * each of eight or more clients, or three for fewer. */
TEST(a_new_worker_is_not_much_slower_than_off_in_its_first_replies) {
    enum { REPLY_TOKENS = 128 };
    int n_bad = 0;
    for (const machine *m = machines; m < machines + COUNT_OF(machines); m++) {
        for (const int *n = (const int[]){1, 4, 8, 32, 0}; *n; n++) {
            double adaptive =
                speed_up(m, (text){.bluffs = true}, (traffic){*n, *n, .n_steps = (*n < 8 ? 3 : 1) * REPLY_TOKENS}, 0);
            if (adaptive >= 0.98) continue;
            printf("%s, c%d: auto %.3f times off\n", m->name, *n, adaptive);
            n_bad++;
        }
    }
    assert_int_equal(n_bad, 0);
}

/* A row count that is first timed in a stalled step must be tried again, or its price would stay too high. */
TEST(a_few_stalled_steps_do_not_spoil_the_estimates) {
    const machine m = {"a draft model on a CPU", 14, 2.7, 0.5, 1.5, 0.25, 1, .stepwise = true};
    const text t = {.acceptance = 0.65};
    double undisturbed = speed_up(&m, t, (traffic){1, 1, 0, 200}, 0);
    for (int first = 1; first < 12; first++)
        assert_true(speed_up(&m, t, (traffic){1, 1, first, 200}, 0) > 0.88 * undisturbed);
}

static void time_step(costs *c, const machine *m, int n_seqs, int n_drafts, double noise) {
    costs_saw_step(c, (cost_load){n_seqs, 0}, n_seqs + n_drafts, step_ms(m, n_seqs, n_drafts) * noise * 1e6);
}

/* Were the stalled step believed, the faster ones after it would make some rows seem free. */
TEST(a_stall_in_the_first_step_of_a_new_load_leaves_the_prices_alone) {
    static const int earlier[][2] = {{1, 0}, {1, 3}, {1, 15}, {12, 52}, {12, 0}, {12, 8}, {3, 0}};
    const machine m = {.stream = 30, .row = 7.5, .seq = 2};
    for (int tenths = 14; tenths <= 20; tenths += 2) {
        costs c = {0};
        for (size_t i = 0; i < COUNT_OF(earlier); i++) time_step(&c, &m, earlier[i][0], earlier[i][1], 1);
        time_step(&c, &m, 10, 30, tenths / 10.0);
        for (int i = 0; i < 10; i++) time_step(&c, &m, 10, 45 - i % 3 * 7, 1);
        assert_true(fabs(costs_of_plain_step(&c, 10) / 1e6 / step_ms(&m, 10, 0) - 1) < 0.1);
        assert_true(fabs(costs_of_rows(&c, 10, 40) / 1e6 / (30 * m.row) - 1) < 0.1);
    }
}

static proposal copy(const uint32_t *tokens, size_t n) {
    proposal p = {0};
    void *memory = NULL;
    drafter_ngram.propose(&(draft_input){.tokens = &(id_vec){(uint32_t *)tokens, n, n}}, &memory, &p);
    free(memory);
    return p;
}

TEST(ngram_lookup_follows_the_longest_match_and_repeats_a_cycle) {
    static const uint32_t fresh[] = {1, 2, 3, 4}, cycle[] = {9, 1, 2, 3, 1, 2};
    static const uint32_t rivals[] = {1, 2, 3, 4, 5, 6, 7, 8, 50, 51, 7, 8, 60, 1, 2, 3, 4, 5, 6, 7, 8};
    assert_int_equal(copy(fresh, COUNT_OF(fresh)).n, 0);
    assert_int_equal(copy(fresh, 1).n, 0);
    proposal weak = copy(cycle, COUNT_OF(cycle)), strong = copy(rivals, COUNT_OF(rivals));
    assert_int_equal(weak.n, MAX_PROPOSED);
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
        cmocka_unit_test(a_new_worker_is_not_much_slower_than_off_in_its_first_replies),
        cmocka_unit_test(a_few_stalled_steps_do_not_spoil_the_estimates),
        cmocka_unit_test(a_stall_in_the_first_step_of_a_new_load_leaves_the_prices_alone),
        cmocka_unit_test(ngram_lookup_follows_the_longest_match_and_repeats_a_cycle),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
