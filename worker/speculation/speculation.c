#include "worker/speculation/speculation.h"

#include "common/util.h"
#include "worker/speculation/costs.h"

#include <math.h>

enum { HEAD, CONTEXT, GRAMMAR };
enum { CONFIDENCE_LEVELS = 16 };

/* Trials that a guess is worth, and that are remembered for all requests and for one. */
enum { PRIOR_TRIALS = 4, SHARED_MEMORY = 200, REQUEST_MEMORY = 32 };
#define PRIOR_ACCEPTANCE 0.7f

/* Estimates go stale unless what they advise against is sometimes tried. A trial comes at most once in this many
 * steps, and costs no more than one part in TRIAL_SHARE of the time. */
enum { TRIAL_STEPS = 64, TRIAL_SHARE = 400 };

/* A draft must beat its cost by this much. The cost is known only roughly; and where requests start and end together,
 * hurrying one of them saves less than the mean cost of a token. */
static double margin(int n_seqs) { return n_seqs > 1 ? 1.25 : 1.05; }

typedef struct {
    float chance;
    sched_request *request;
} candidate;

struct speculation {
    speculation_config config;
    drafter *drafters[SPECULATION_MAX_DRAFTERS];                       /* NULL where there is none, and for GRAMMAR. */
    tally calibration[SPECULATION_MAX_DRAFTERS][2][CONFIDENCE_LEVELS]; /* By drafter, greediness and confidence. */
    tally head_record;
    costs costs;
    cost_load load; /* The sequences that sample in this step. */
    int depth;      /* The best for them, */
    double rate;    /* and the tokens per nanosecond that it should give. */
    int n_steps_since_trial;
    unsigned n_trials;
    VEC(candidate) candidates;
};

speculation *speculation_new(const speculation_config *config) {
    speculation *s = mem_zalloc(1, sizeof *s);
    s->config = *config;
    s->drafters[HEAD] = config->only ? config->only : config->max_chain ? draft_from_head : NULL;
    s->drafters[CONTEXT] = config->only ? NULL : draft_from_context;
    return s;
}

void speculation_free(speculation *s) {
    if (s) free(s->candidates.at);
    free(s);
}

void request_drafts_free(request_drafts *d) {
    for (int k = 0; k < SPECULATION_MAX_DRAFTERS; k++) free(d->drafters[k].memory);
}

/* ---- Chances ---- */

static void tally_add(tally *t, bool hit, float trials, float memory) {
    t->hits += (float)hit - t->hits / memory;
    t->trials += trials - t->trials / memory;
}

static float tally_rate(tally t, float prior) { return (t.hits + PRIOR_TRIALS * prior) / (t.trials + PRIOR_TRIALS); }

static int level_of(float confidence) {
    return (int)fmaxf(0, fminf(confidence * CONFIDENCE_LEVELS, CONFIDENCE_LEVELS - 1));
}

/* How often drafts of this confidence have stood, over all requests. */
static float calibrated(const speculation *s, int k, const request_drafts *d, float confidence) {
    return tally_rate(s->calibration[k][d->greedy][level_of(confidence)], confidence);
}

/* Turns a drafter's confidences into the chance that each token stands, and returns how many should. */
static float weigh(const speculation *s, int k, const request_drafts *d, proposal *p) {
    float luck = tally_rate(d->drafters[k].luck, 1), chance = 1, sum = 0;
    for (int j = 0; j < p->n; j++) {
        chance *= fminf(0.995f, luck * calibrated(s, k, d, p->confidence[j]));
        sum += p->confidence[j] = chance;
    }
    return sum;
}

static float head_acceptance(const speculation *s, const request_drafts *d) {
    return tally_rate(d->drafters[HEAD].record, tally_rate(s->head_record, PRIOR_ACCEPTANCE));
}

/* The step's tokens judge every proposal, whether or not it was verified. */
static void score(speculation *s, int k, request_drafts *d, const sched_item *item) {
    const proposal *p = &d->drafters[k].proposal;
    bool hit = true;
    for (int j = 0; hit && j < MIN(p->n, (int)item->n_tokens); j++) {
        hit = p->tokens[j] == (uint32_t)item->tokens[j];
        tally_add(&d->drafters[k].luck, hit, calibrated(s, k, d, p->confidence[j]), REQUEST_MEMORY);
        tally_add(&d->drafters[k].record, hit, 1, REQUEST_MEMORY);
        tally_add(&s->calibration[k][d->greedy][level_of(p->confidence[j])], hit, 1, SHARED_MEMORY);
        if (k == HEAD) tally_add(&s->head_record, hit, 1, SHARED_MEMORY);
    }
}

/* ---- How deep the head drafts ---- */

static cost_load load_of(const sched_batch *plan) {
    int n_seqs = 0;
    uint64_t n_tokens = 0;
    for (const sched_item *item = plan->items; item < plan->items + plan->n_items; item++) {
        n_seqs += item->samples;
        n_tokens += item->samples ? item->position + item->n_rows : 0;
    }
    return (cost_load){n_seqs, n_tokens};
}

static bool is_trial(const speculation *s) {
    double share = costs_of_draft(&s->costs, s->load.n_seqs) / fmax(1, costs_of_plain_step(&s->costs, s->load.n_seqs));
    return s->n_steps_since_trial >= fmax(TRIAL_STEPS, TRIAL_SHARE * share);
}

/* Deepens by one a step at most, so that a cost not yet measured is met a little at a time. */
static void find_best_depth(speculation *s, const sched_batch *plan, request_drafts *const *drafts, int deepest) {
    int n = s->load.n_seqs;
    double n_tokens[OP_MAX_CHAIN + 1] = {0}, plain_ns = costs_of_plain_step(&s->costs, n), sum = n;
    deepest = MIN(deepest, s->depth + 1);
    for (uint32_t i = 0; i < plan->n_items; i++) {
        double acceptance = plan->items[i].samples ? head_acceptance(s, drafts[i]) : 0, chance = 1;
        for (int depth = 1; depth <= deepest; depth++) n_tokens[depth] += chance *= acceptance;
    }
    s->depth = 0;
    s->rate = plain_ns ? n / plain_ns : 0;
    for (int depth = 1; plain_ns && depth <= deepest; depth++) {
        double extra_ns = costs_of_rows(&s->costs, n, n + n * depth) + depth * costs_of_draft(&s->costs, n);
        double rate = (sum += n_tokens[depth]) / (plain_ns + margin(n) * extra_ns);
        if (rate > s->rate) s->depth = depth, s->rate = rate;
    }
}

int speculation_depth(speculation *s, const sched_batch *plan, request_drafts *const *drafts, bool watched) {
    s->load = load_of(plan);
    if (!s->load.n_seqs) return 0;
    int deepest = MIN(s->config.max_chain, s->config.max_draft_rows / s->load.n_seqs);
    if (s->config.fixed_depth) return MIN(s->config.max_chain, MAX(1, deepest));
    find_best_depth(s, plan, drafts, deepest);
    if (!s->depth) return is_trial(s) && deepest;
    return watched ? MIN(deepest, s->depth + 2) : s->depth; /* A confident run may go further than the mean. */
}

/* One more pass pays if the rows worth verifying that it adds are worth more than its time. */
bool speculation_go_on(const speculation *s, const sched_batch *plan, request_drafts *const *drafts,
                       const op_outcome *outcomes) {
    if (s->config.fixed_depth) return true;
    int n = s->load.n_seqs, n_rows = n;
    for (uint32_t i = 0; i < plan->n_items; i++) n_rows += outcomes[i].n_drafted;
    double row_tokens = s->rate * costs_of_rows(&s->costs, n_rows, n_rows + n) / n, gain = 0;
    for (uint32_t i = 0; i < plan->n_items; i++) {
        proposal p = {0};
        draft_from_head(NULL, &outcomes[i], NULL, &p);
        weigh(s, HEAD, drafts[i], &p);
        if (p.n) gain += fmax(0, p.confidence[p.n - 1] * head_acceptance(s, drafts[i]) - row_tokens);
    }
    return gain > s->rate * costs_of_draft(&s->costs, n);
}

/* ---- What the next step verifies ---- */

static void propose(speculation *s, request_drafts *d, const sched_item *item, const op_outcome *outcome) {
    float best = -1;
    d->chosen.n = 0;
    for (int k = 0; k < SPECULATION_MAX_DRAFTERS; k++) {
        if (k == GRAMMAR ? !d->grammar || s->config.only : !s->drafters[k]) continue;
        score(s, k, d, item);
        proposal *p = &d->drafters[k].proposal;
        p->n = 0;
        if (item->finish) continue;
        if (k == GRAMMAR)
            draft_from_grammar(d->grammar, p);
        else
            s->drafters[k](&item->request->tokens, outcome, &d->drafters[k].memory, p);
        if (k != GRAMMAR && d->grammar) draft_keep_allowed(d->grammar, p);
        if (s->config.fixed_depth) p->n = MIN(p->n, s->config.fixed_depth);
        proposal weighed = *p;
        float n_expected = weigh(s, k, d, &weighed);
        if (p->n && n_expected > best) d->chosen = weighed, best = n_expected;
    }
}

static int likeliest_first(const void *a, const void *b) {
    float x = ((const candidate *)a)->chance, y = ((const candidate *)b)->chance;
    return (x < y) - (x > y);
}

/* How many of the candidates, likeliest first, give the best rate. The head's passes are paid either way. */
static size_t worth_verifying(const speculation *s, int n_seqs, double passes_ns, double markup) {
    double n_tokens = n_seqs, plain_ns = costs_of_plain_step(&s->costs, n_seqs);
    if (!plain_ns) return 0;
    double best = n_tokens / (plain_ns + passes_ns);
    size_t n_best = 0;
    for (int n = 1; n <= (int)s->candidates.n && n <= s->config.max_draft_rows; n++) {
        n_tokens += s->candidates.at[n - 1].chance;
        double rate = n_tokens / (plain_ns + passes_ns + markup * costs_of_rows(&s->costs, n_seqs, n_seqs + n));
        if (rate > best) best = rate, n_best = n;
    }
    return n_best;
}

/* What the price of a row is multiplied by. Trials take it for lower and for higher in turn. */
static double next_markup(speculation *s) {
    bool trial = is_trial(s);
    s->n_steps_since_trial = trial ? 0 : s->n_steps_since_trial + 1;
    if (!trial) return margin(s->load.n_seqs);
    return s->n_trials++ % 2 ? 0.5 : 2;
}

static void learn_costs(speculation *s, const sched_batch *plan, const op_outcome *outcomes, int n_passes, double ns) {
    double passes_ns = fmin(ns / 1.1, (double)(outcomes[0].drafted_ns - outcomes[0].accepted_ns));
    if (n_passes) costs_saw_draft(&s->costs, s->load.n_seqs, passes_ns / n_passes);
    if (plan->n_rows == s->load.n_seqs + plan->n_draft_rows)
        costs_saw_step(&s->costs, s->load, (int)plan->n_rows, ns - passes_ns);
}

void speculation_next(speculation *s, const sched_batch *plan, request_drafts *const *drafts,
                      const op_outcome *outcomes, int n_passes, uint64_t step_ns) {
    /* Below this chance a draft adds under a fiftieth of a token, which no row is cheap enough for. */
    const float least = s->config.fixed_depth ? -1 : 0.02f;
    if (!s->load.n_seqs) return;
    learn_costs(s, plan, outcomes, n_passes, (double)step_ns);

    int n_seqs = 0;
    s->candidates.n = 0;
    for (uint32_t i = 0; i < plan->n_items; i++) {
        const sched_item *item = &plan->items[i];
        if (!item->samples) continue;
        propose(s, drafts[i], item, &outcomes[i]);
        n_seqs += !item->finish;
        const proposal *p = &drafts[i]->chosen;
        for (int j = 0; j < p->n && p->confidence[j] > least; j++)
            vec_push(&s->candidates, (candidate){p->confidence[j], item->request});
    }
    double markup = next_markup(s);
    if (!s->candidates.n) return;

    qsort(s->candidates.at, s->candidates.n, sizeof *s->candidates.at, likeliest_first);
    size_t n = s->config.fixed_depth ? MIN(s->candidates.n, (size_t)s->config.max_draft_rows)
                                     : worth_verifying(s, n_seqs, n_passes * costs_of_draft(&s->costs, n_seqs), markup);
    for (size_t i = 0; i < n; i++) s->candidates.at[i].request->n_drafts++;
}
