/* A job's turn comes when some worker of its model could start it about now. Binding no earlier keeps the queue's
 * order. It then goes to the worker where it costs least, which may be a busier one that has its prefix.
 *
 * All of this is an estimate from what workers report, and other routers act on the same reports. A wrong guess costs
 * time and nothing else, since a worker starts a request only when its own books allow. */
#include "router/fleet/internal.h"

#include "common/util.h"

#include <string.h>

/* Costs are in the time that one token of prefill takes. */
enum {
    UNCACHED_COST = 4, /* Computing a token again also delays later requests, and evicts their prefixes. */
    NEIGHBOUR_COST = 64,
    SHORTAGE_COST = 1, /* For each token that the pool lacks room for. */
    SEAT_COST = 2048,  /* For each request that must end before this one can start. */
};

enum {
    QUIET_TICKS = 4,           /* A worker that has been silent for longer may be frozen. */
    LIKELY_MAX_OUTPUT = 8192,  /* Clients ask for far more output than they use. */
    SIGN_OF_LIFE_MS = 100,     /* Workers that die together are all found dead within this. */
    STEPS_OF_WAITING_WORK = 2, /* Keeps every step full. */
};

/* A worker's load, with the jobs that are still on their way to it. */
typedef struct {
    uint64_t n_seqs, n_waiting, pages, waiting_tokens;
    bool has_unproven, has_suspect;
} outlook;

static outlook look_at(const fleet_worker *w) {
    const Pb__Load *load = &w->load;
    outlook o = {.n_waiting = load->waiting - MIN(load->paused, load->waiting),
                 .pages = load->reserved_pages + load->waiting_pages,
                 .waiting_tokens = load->waiting_tokens};
    const fleet_job *job;
    TAILQ_FOREACH(job, &w->unproven, next_unproven) {
        if (job->started && job->paused) continue;
        o.has_unproven = true;
        o.has_suspect |= job_is_suspect(job);
        if (job->started || load->submitted >= job->ordinal) continue;
        o.n_waiting++;
        o.pages += job->n_pages;
        o.waiting_tokens += job->n_uncached;
    }
    o.n_seqs = load->running + o.n_waiting;
    return o;
}

static bool has_room(const fleet_worker *w, const outlook *o) {
    return o->n_waiting < FLEET_MIN_WAITING ||
           (o->n_seqs < w->limits.max_seqs && o->pages < w->load.pages &&
            o->waiting_tokens < (uint64_t)STEPS_OF_WAITING_WORK * w->limits.step_tokens);
}

static bool is_quiet(const fleet_worker *w) { return w->silent_ticks > QUIET_TICKS; }

static bool turn_has_come(const fleet_model *m) {
    for (size_t i = 0; i < m->workers.n; i++) {
        const fleet_worker *w = m->workers.at[i];
        if (w->state != FLEET_WORKER_READY || is_quiet(w)) continue;
        outlook o = look_at(w);
        if (!o.has_suspect && has_room(w, &o)) return true;
    }
    return false;
}

/* What is wrong with a worker for a job, in rising order. Only those with the least wrong are considered. */
enum { QUIET = 1, SHORT_CONTEXT = 2, OTHER_BYTES = 4, UNFIT = 8 };

static unsigned drawbacks(const fleet_worker *w, const fleet_job *job) {
    const served_model *model = w->model;
    uint32_t context = model->card->max_model_len;
    if (w->state != FLEET_WORKER_READY || job_length(job) >= context ||
        !served_model_interchangeable(model, job->model))
        return UNFIT;
    bool same = job->ran_on ? !strcmp(job->ran_on->card->fingerprint, model->card->fingerprint)
                            : job->model->wording_hash == model->wording_hash;
    uint32_t output = MIN(job->submit->max_tokens, job->emitted.n + LIKELY_MAX_OUTPUT);
    return (same ? 0 : OTHER_BYTES) | (job->submit->n_prompt + output > context ? SHORT_CONTEXT : 0) |
           (is_quiet(w) ? QUIET : 0);
}

/* A suspect shares a worker only with jobs that have shown themselves harmless, so that a death there names it. */
static bool may_join(const fleet_worker *w, const outlook *o, const fleet_job *job) {
    if (!job_is_suspect(job)) return !o->has_suspect;
    return !o->has_unproven && w->heard_ns > job->queued_ns + SIGN_OF_LIFE_MS * MS_NS;
}

static bool is_cached(const void *set, const prefix_keys *keys, size_t i) { return key_set_has(set, keys->at[i]); }

static bool is_shared(const void *other, const prefix_keys *keys, size_t i) {
    const prefix_keys *theirs = other;
    return i < theirs->n && theirs->at[i] == keys->at[i];
}

/* How many keys pass a test that holds up to some key and fails from there on, or n_known if that is more. */
static size_t count_keys(const prefix_keys *keys, size_t n_known,
                         bool (*passes)(const void *, const prefix_keys *, size_t), const void *context) {
    if (n_known == keys->n || !passes(context, keys, n_known)) return n_known;
    size_t low = n_known + 1, high = keys->n;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (passes(context, keys, middle))
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* A prefix that another job is about to compute there is as good as cached, and its pages are already counted. */
static placement estimate(fleet_worker *w, const fleet_job *job) {
    size_t n_shared = 0, n_cached = 0;
    if (!job->submit->prompt_logprobs || job->emitted.n) {
        const fleet_job *other;
        TAILQ_FOREACH(other, &w->unproven, next_unproven)
            n_shared = count_keys(job->keys, n_shared, is_shared, other->keys);
        n_cached = count_keys(job->keys, n_shared, is_cached, &w->cached);
    }
    uint64_t n_output = MIN(job->submit->max_tokens - job->emitted.n, w->limits.reserve_tokens);
    uint64_t n_own = job_length(job) + n_output - n_shared * PREFIX_KEY_TOKENS;
    return (placement){.worker = w,
                       .n_pages = (uint32_t)(w->limits.state_pages + DIV_UP(n_own, w->limits.page_tokens)),
                       .n_uncached = (uint32_t)(job_length(job) - n_cached * PREFIX_KEY_TOKENS)};
}

static uint64_t excess(uint64_t wanted, uint64_t limit) { return wanted - MIN(wanted, limit); }

static uint64_t cost_of(const placement *p, const outlook *o) {
    const fleet_worker *w = p->worker;
    return w->load.prefill_tokens + o->waiting_tokens + (uint64_t)UNCACHED_COST * p->n_uncached +
           NEIGHBOUR_COST * o->n_seqs + SEAT_COST * excess(o->n_seqs + 1, w->limits.max_seqs) +
           SHORTAGE_COST * excess(o->pages + p->n_pages, w->load.pages) * w->limits.page_tokens;
}

/* Among equals, all routers choose alike for one prompt and differently for others. */
static uint64_t tie_breaker(const fleet_worker *w, const fleet_job *job) {
    uint64_t state = w->id_hash ^ (job->keys->n ? job->keys->at[job->keys->n - 1] : 0);
    return rng_next(&state);
}

placement placement_choose(const fleet_model *m, const fleet_job *job) {
    placement best = {0};
    if (!turn_has_come(m)) return best;
    unsigned least = UNFIT;
    for (size_t i = 0; i < m->workers.n; i++) least = MIN(least, drawbacks(m->workers.at[i], job));
    if (least == UNFIT) return (placement){.hopeless = true};

    uint64_t best_cost = 0;
    for (size_t i = 0; i < m->workers.n; i++) {
        fleet_worker *w = m->workers.at[i];
        if (drawbacks(w, job) != least) continue;
        outlook o = look_at(w);
        if (!may_join(w, &o, job)) continue;
        placement p = estimate(w, job);
        uint64_t cost = cost_of(&p, &o);
        if (!best.worker || cost < best_cost ||
            (cost == best_cost && tie_breaker(w, job) < tie_breaker(best.worker, job)))
            best = p, best_cost = cost;
    }
    return best;
}
