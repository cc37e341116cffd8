#include "worker/speculation/speculation.h"

#include "common/util.h"
#include "worker/speculation/policy.h"

#include <math.h>
#include <string.h>

/* A rate starts from a prior that counts as PRIOR_TRIALS trials, so that a few misses in a row, which any text has, do
 * not stop the drafting. A rate over all requests remembers about the last SHARED_MEMORY trials, and one request's rate
 * the last REQUEST_MEMORY. While a device drafter is idle, that rate fades over IDLE_MEMORY steps, or the misses that
 * have stopped it would stop it for good. A stepwise drafter has too much to catch up on to be tried so often. */
enum { PRIOR_TRIALS = 10, SHARED_MEMORY = 200, REQUEST_MEMORY = 32, IDLE_MEMORY = 256 };
#define PRIOR_ACCEPTANCE 0.7f
/* A drafter that claims to be surer than this is believed only once it has been right, since it would get many rows. */
#define MOST_PRIOR_CHANCE 0.9f

/* A draft's gain must exceed its cost by this factor, because the cost is known only roughly. A batch needs more: where
 * requests start and end together, hurrying one of them saves less than the mean cost of a token. */
static double margin(int n_seqs) { return n_seqs > 1 ? 1.25 : 1.05; }

speculation *speculation_new(const speculation_config *config) {
    speculation *s = mem_zalloc(1, sizeof *s);
    s->config = *config;
    return s;
}

void speculation_free(speculation *s) {
    if (!s) return;
    free(s->candidates.at);
    free(s->jobs.at);
    free(s->job_drafts.at);
    free(s);
}

void request_drafts_free(request_drafts *d) {
    for (int k = 0; k < MAX_DRAFTERS; k++) {
        free(d->drafters[k].memory);
        d->drafters[k].memory = NULL;
    }
}

/* ---- Chances ---- */

static void hit_rate_fade(hit_rate *t, float memory) {
    t->hits -= t->hits / memory;
    t->trials -= t->trials / memory;
}

static void hit_rate_add(hit_rate *t, bool hit, float trials, float memory) {
    hit_rate_fade(t, memory);
    t->hits += (float)hit;
    t->trials += trials;
}

static float hit_rate_of(hit_rate t, float prior) {
    return (t.hits + PRIOR_TRIALS * prior) / (t.trials + PRIOR_TRIALS);
}

static int level_of(float confidence) {
    return (int)fmaxf(0, fminf(confidence * CONFIDENCE_LEVELS, CONFIDENCE_LEVELS - 1));
}

/* How often drafts of this confidence have been right, over all requests. */
static float calibrated(const speculation *s, int k, const request_drafts *d, float confidence) {
    return hit_rate_of(s->calibration[k][d->greedy][level_of(confidence)], fminf(confidence, MOST_PRIOR_CHANCE));
}

/* Turns a drafter's confidences into the chance that each token is accepted. */
static void weigh(const speculation *s, int k, const request_drafts *d, proposal *p) {
    float ratio = hit_rate_of(d->drafters[k].acceptance_ratio, 1), chance = 1;
    for (int j = 0; j < p->n; j++) {
        chance *= fminf(0.995f, ratio * calibrated(s, k, d, p->confidence[j]));
        p->confidence[j] = chance;
    }
}

float policy_device_acceptance(const speculation *s, const request_drafts *d) {
    int k = s->config.drafters.device_index;
    return hit_rate_of(d->drafters[k].acceptance, hit_rate_of(s->acceptance[k], PRIOR_ACCEPTANCE));
}

/* Scores a drafter's last proposal against the tokens that the step gave, whether or not that proposal was verified. */
static void score(speculation *s, int k, request_drafts *d, const sched_item *item) {
    const proposal *p = &d->drafters[k].proposal;
    bool hit = true;
    if (!p->n && s->config.drafters.on_device) hit_rate_fade(&d->drafters[k].acceptance, IDLE_MEMORY);
    for (int j = 0; hit && j < MIN(p->n, (int)item->n_tokens); j++) {
        hit = p->tokens[j] == (uint32_t)item->tokens[j];
        hit_rate_add(&d->drafters[k].acceptance_ratio, hit, calibrated(s, k, d, p->confidence[j]), REQUEST_MEMORY);
        hit_rate_add(&d->drafters[k].acceptance, hit, 1, REQUEST_MEMORY);
        hit_rate_add(&s->calibration[k][d->greedy][level_of(p->confidence[j])], hit, 1, SHARED_MEMORY);
        hit_rate_add(&s->acceptance[k], hit, 1, SHARED_MEMORY);
    }
}

/* ---- How deep the device drafter drafts ---- */

static cost_load load_of(const sched_batch *plan) {
    int n_seqs = 0;
    uint64_t n_tokens = 0;
    for (const sched_item *item = plan->items; item < plan->items + plan->n_items; item++) {
        n_seqs += item->samples;
        n_tokens += item->samples ? item->position + item->n_rows : 0;
    }
    return (cost_load){n_seqs, n_tokens};
}

/* While the drafter is idle, a trial also costs a pass. */
static bool trial_is_due(const speculation *s) {
    double extra_ns = s->depth ? 0 : costs_of_draft_at_most(&s->costs, s->load.n_seqs);
    return s->n_steps_since_trial >= TRIAL_STEPS && s->ns_since_trial >= TRIAL_SHARE * extra_ns;
}

/* Where rows are too dear for a draft of average acceptance, a pass may still pay for the half of its drafts that the
 * drafter is surest of. With SmolLM2's drafts, those are 0.64 to 0.93 of the way from the average to certainty. */
static void consider_surer_half(speculation *s, double acceptance, double plain_ns) {
    int n = s->load.n_seqs, n_sure = n / 2;
    double chance = acceptance + 0.7 * fmin(acceptance, 1 - acceptance);
    double extra_ns = costs_of_rows(&s->costs, n, n + n_sure) + costs_of_draft(&s->costs, n);
    double rate = (n + n_sure * chance) / (plain_ns + margin(n) * extra_ns);
    if (rate > s->rate) s->depth = 1, s->rate = rate;
}

/* Sets s->depth and s->rate. The depth grows by at most one pass in a step, so that a cost that has not been measured
 * yet is met a little at a time. */
static void find_best_depth(speculation *s, const sched_batch *plan, request_drafts *const *drafts, int deepest) {
    int n = s->load.n_seqs;
    double n_tokens[OP_MAX_DRAFTS + 1] = {0}, plain_ns = costs_of_plain_step(&s->costs, n), sum = n;
    deepest = MIN(deepest, s->depth + MAX(1, drafters_drafts(&s->config.drafters, 1)));
    for (uint32_t i = 0; i < plan->n_items; i++) {
        double acceptance = plan->items[i].samples ? policy_device_acceptance(s, drafts[i]) : 0, chance = 1;
        for (int depth = 1; depth <= deepest; depth++) n_tokens[depth] += chance *= acceptance;
    }
    s->depth = 0;
    s->rate = plain_ns ? n / plain_ns : 0;
    for (int depth = 1; plain_ns && depth <= deepest; depth++) {
        int n_passes = s->config.drafters.stepwise ? depth : drafters_passes(&s->config.drafters, depth);
        double extra_ns = costs_of_rows(&s->costs, n, n + n * depth) + n_passes * costs_of_draft(&s->costs, n);
        double rate = (sum += n_tokens[depth]) / (plain_ns + margin(n) * extra_ns);
        if (rate > s->rate) s->depth = depth, s->rate = rate;
    }
    if (!s->depth && plain_ns && deepest && n > 1 && s->config.drafters.on_device)
        consider_surer_half(s, n_tokens[1] / n, plain_ns);
}

/* The drafts that the device drafter should make for each sequence. */
static int choose_depth(speculation *s, const sched_batch *plan, request_drafts *const *drafts, bool pass_by_pass) {
    int deepest = MIN(drafters_max_drafts(&s->config.drafters), s->config.max_draft_rows / s->load.n_seqs);
    if (s->config.fixed_depth) return MIN(s->config.fixed_depth, MAX(1, deepest));
    find_best_depth(s, plan, drafts, deepest);
    if (!s->depth) return s->is_trial && deepest;
    return pass_by_pass ? MIN(deepest, s->depth + 2) : s->depth; /* A confident run may go further than the mean. */
}

int speculation_passes(speculation *s, const sched_batch *plan, request_drafts *const *drafts, bool pass_by_pass) {
    s->load = load_of(plan);
    s->is_trial = trial_is_due(s);
    if (!s->load.n_seqs || !(s->config.drafters.on_device || s->config.drafters.stepwise)) return 0;
    return drafters_passes(&s->config.drafters, choose_depth(s, plan, drafts, pass_by_pass));
}

double policy_gain_of_another(const speculation *s, const request_drafts *d, proposal p, double row_tokens) {
    weigh(s, s->config.drafters.device_index, d, &p);
    return p.n ? fmax(0, p.confidence[p.n - 1] * policy_device_acceptance(s, d) - row_tokens) : 0;
}

/* Another pass pays if the tokens that it should add, less their rows' cost, are worth more than its time. */
bool speculation_go_on(const speculation *s, const sched_batch *plan, request_drafts *const *drafts,
                       const op_outcome *outcomes) {
    if (s->config.fixed_depth) return true;
    int n = s->load.n_seqs, n_rows = n;
    for (uint32_t i = 0; i < plan->n_items; i++) n_rows += outcomes[i].n_drafted;
    double row_tokens = s->rate * costs_of_rows(&s->costs, n_rows, n_rows + n) / n, gain = 0;
    for (uint32_t i = 0; i < plan->n_items; i++) {
        proposal p = {0};
        propose_device_drafts(&(draft_input){.outcome = &outcomes[i]}, NULL, &p);
        gain += policy_gain_of_another(s, drafts[i], p, row_tokens);
    }
    return gain > s->rate * costs_of_draft(&s->costs, n);
}

/* ---- What the next step verifies ---- */

static int most_drafts(const speculation *s) { return s->config.fixed_depth ? s->config.fixed_depth : OP_MAX_DRAFTS; }

void policy_consider(const speculation *s, int k, request_drafts *d, const draft_input *in) {
    const drafter_set *set = &s->config.drafters;
    proposal *p = &d->drafters[k].proposal;
    for (int other = 0; p->n && other < set->n; other++)
        if (other != k && set->at[other]->trim) set->at[other]->trim(in, p);
    if (!p->n) return;
    proposal weighed = *p;
    weighed.n = MIN(p->n, most_drafts(s));
    weigh(s, k, d, &weighed);
    if (!d->chosen.n || expected_tokens(&weighed) > expected_tokens(&d->chosen)) d->chosen = weighed;
}

/* Scores every drafter's last proposal, and asks all but a stepwise one for another. */
static void propose(speculation *s, request_drafts *d, const sched_item *item, const op_outcome *outcome) {
    const drafter_set *set = &s->config.drafters;
    draft_input in = {&item->request->tokens, d->grammar, outcome, d->sample, d->n_prompt};
    d->chosen.n = 0;
    for (int k = 0; k < set->n; k++) {
        score(s, k, d, item);
        d->drafters[k].proposal.n = 0;
        if (item->is_last || !set->at[k]->propose) continue;
        set->at[k]->propose(&in, &d->drafters[k].memory, &d->drafters[k].proposal);
        policy_consider(s, k, d, &in);
    }
}

/* Chooses drafts to follow a step that is still running, and is verifying the n_verified in `verified`. If a host
 * drafter's proposal is right, it tells what that step will give and what follows. Otherwise the device will take the
 * n_drafted that its own drafter is making, of which only the usual acceptance is known. */
static void guess(const speculation *s, request_drafts *d, const uint32_t *verified, int n_verified, int n_drafted) {
    const drafter_set *set = &s->config.drafters;
    float fallback[OP_MAX_DRAFTS] = {0}, acceptance = policy_device_acceptance(s, d), chance = 1, best_gain = 0;
    for (int j = 0; j < n_drafted; j++) d->chosen.confidence[j] = fallback[j] = chance *= acceptance;
    d->chosen.n = n_drafted;
    d->guess.n_rows = 0;
    for (int k = 0; k < set->n; k++) {
        if (set->at[k]->on_device || !d->drafters[k].proposal.n) continue;
        proposal p = d->drafters[k].proposal;
        int n_accepted = (int)kv_common_length(p.tokens, verified, (uint32_t)MIN(p.n, n_verified));
        int first = n_accepted + 1, n = MIN(p.n - first, most_drafts(s)), n_either = MAX(n, n_drafted);
        if (n <= 0) continue;
        weigh(s, k, d, &p);
        float chances[OP_MAX_DRAFTS], gain = 0;
        for (int j = 0; j < n_either; j++) {
            chances[j] = (j < n ? p.confidence[first + j] : 0) + (1 - p.confidence[n_accepted]) * fallback[j];
            gain += chances[j] - fallback[j];
        }
        if (gain <= best_gain) continue;
        best_gain = gain;
        d->chosen.n = n_either;
        memcpy(d->chosen.confidence, chances, n_either * sizeof *chances);
        memcpy(d->chosen.tokens, p.tokens + first, n * sizeof *p.tokens);
        d->guess.n_rows = 1 + n;
        d->guess.n_accepted = n_accepted;
        d->guess.token = p.tokens[n_accepted];
    }
    if (d->grammar && matcher_is_slow(d->grammar)) d->chosen.n = 0; /* As its `trim` would decide. */
}

static int likeliest_first(const void *a, const void *b) {
    float x = ((const candidate *)a)->chance, y = ((const candidate *)b)->chance;
    return (x < y) - (x > y);
}

/* Returns how many of the candidates, likeliest first, give the most tokens per second. The drafter's passes are paid
 * either way. */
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

/* Returns the factor on the price of a row for the next step. Trials halve it and double it in turn, so that both more
 * and fewer rows get timed. */
static double next_markup(speculation *s) {
    s->n_steps_since_trial++;
    if (!s->is_trial) return margin(s->load.n_seqs);
    s->is_trial = false;
    s->ns_since_trial = s->n_steps_since_trial = 0;
    return s->n_trials++ % 2 ? 0.5 : 2;
}

static void learn_costs(speculation *s, const sched_batch *plan, const op_outcome *outcomes, int n_passes, double ns) {
    cost_load load = load_of(plan);
    s->trial_credit_ns = fmin(s->trial_credit_ns + ns / TRIAL_SHARE, 0);
    s->ns_since_trial += ns;
    double passes_ns = load.n_seqs ? fmin(ns / 1.1, (double)(outcomes[0].drafted_ns - outcomes[0].accepted_ns)) : 0;
    if (n_passes) costs_saw_draft(&s->costs, load.n_seqs, passes_ns / n_passes);
    if (plan->n_rows == load.n_seqs + plan->n_draft_rows)
        costs_saw_step(&s->costs, load, (int)plan->n_rows, ns - passes_ns);
    else if (plan->n_rows > plan->n_items + plan->n_draft_rows) /* Otherwise an overlapped step has lost rows. */
        costs_saw_prompt(&s->costs, (int)plan->n_rows, ns - passes_ns);
}

/* Sets n_drafts for the requests that go on from this step, from what has been chosen for each. */
static void share_rows(speculation *s, const sched_batch *plan, request_drafts *const *drafts, int n_passes) {
    /* Below this chance a draft adds under a fiftieth of a token, which no row is cheap enough for. */
    const float least = s->config.fixed_depth ? -1 : 0.02f;
    if (!s->load.n_seqs) return;

    int n_seqs = 0;
    s->candidates.n = 0;
    for (uint32_t i = 0; i < plan->n_items; i++) {
        const sched_item *item = &plan->items[i];
        if (!item->samples || item->is_last) continue;
        n_seqs++;
        item->request->n_drafts = 0;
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

void speculation_learn(speculation *s, const sched_batch *plan, request_drafts *const *drafts,
                       const op_outcome *outcomes, int n_passes, uint64_t step_ns) {
    learn_costs(s, plan, outcomes, n_passes, (double)step_ns);
    for (uint32_t i = 0; i < plan->n_items; i++)
        if (plan->items[i].samples) propose(s, drafts[i], &plan->items[i], &outcomes[i]);
}

void speculation_next(speculation *s, const sched_batch *plan, request_drafts *const *drafts,
                      const op_outcome *outcomes, int n_passes, uint64_t step_ns) {
    speculation_learn(s, plan, drafts, outcomes, n_passes, step_ns);
    if (speculation_needs_tokens(s)) n_passes = stepwise_draft(s, plan, drafts);
    share_rows(s, plan, drafts, n_passes);
}

void speculation_guess(speculation *s, const sched_batch *plan, request_drafts *const *drafts, const uint32_t *tokens,
                       int n_passes) {
    int n_drafted = MIN(drafters_drafts(&s->config.drafters, n_passes), most_drafts(s));
    for (uint32_t i = 0; i < plan->n_items; i++) {
        const sched_item *item = &plan->items[i];
        const uint32_t *verified = tokens + item->first_row + item->n_rows - item->n_drafts;
        if (item->samples) guess(s, drafts[i], verified, (int)item->n_drafts, n_drafted);
    }
    share_rows(s, plan, drafts, n_passes);
}
