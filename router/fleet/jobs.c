/* A job's way through the fleet: the queue, placement, its outputs, and its return when a worker is lost. */
#include "router/fleet/internal.h"

#include "common/log.h"
#include "common/util.h"

#include <string.h>

static void send_control(fleet *f, const fleet_job *job, Pb__Control__Action action) {
    Pb__Control control = PB__CONTROL__INIT;
    control.id = job->id;
    control.action = action;
    Pb__ToWorker message = PB__TO_WORKER__INIT;
    message.body_case = PB__TO_WORKER__BODY_CONTROL;
    message.control = &control;
    f->io.send(f->io.context, job->worker->peer, &message);
}

static void leave_unstarted(fleet_job *job) {
    job->worker->n_unstarted--;
    job->worker->unstarted_pages -= job->n_pages;
}

static void unassign(fleet *f, fleet_job *job) {
    if (!job->started) leave_unstarted(job);
    TAILQ_REMOVE(&job->worker->jobs, job, next);
    job->worker->n_jobs--;
    job->worker = NULL;
    f->slots.at[(uint32_t)job->id] = NULL;
    vec_push(&f->free_slots, (uint32_t)job->id);
}

/* Takes the job off whichever list it is on. */
static void detach(fleet *f, fleet_job *job) {
    switch (job->state) {
    case FLEET_JOB_OUTSIDE: break;
    case FLEET_JOB_ASSIGNED: unassign(f, job); break;
    case FLEET_JOB_DOOMED: TAILQ_REMOVE(&f->doomed, job, next); break;
    case FLEET_JOB_QUEUED:
        TAILQ_REMOVE(&f->queue, job, next);
        f->totals.queued--;
        break;
    }
    job->state = FLEET_JOB_OUTSIDE;
}

static void withdraw(fleet *f, fleet_job *job) {
    if (job->state == FLEET_JOB_ASSIGNED) send_control(f, job, PB__CONTROL__ACTION__CANCEL);
    detach(f, job);
}

static void fail(fleet *f, fleet_job *job, fleet_failure kind, const char *message) {
    withdraw(f, job);
    job->handlers->failure(job, kind, message);
}

void fleet_add(fleet *f, fleet_job *job, uint64_t now_ns) {
    job->state = FLEET_JOB_QUEUED;
    job->queued_ns = now_ns;
    TAILQ_INSERT_TAIL(&f->queue, job, next);
    f->totals.queued++;
    f->io.wake(f->io.context);
}

void fleet_cancel(fleet *f, fleet_job *job) {
    withdraw(f, job);
    free(job->emitted.at);
    job->emitted = (id_vec){0};
}

/* A job is paused at its worker only once it has started, so that it cannot hold a place among the unstarted. */
void fleet_pause(fleet *f, fleet_job *job, bool paused) {
    if (job->paused == paused) return;
    job->paused = paused;
    if (job->state == FLEET_JOB_ASSIGNED && job->started)
        send_control(f, job, paused ? PB__CONTROL__ACTION__PAUSE : PB__CONTROL__ACTION__RESUME);
}

void fleet_recall_jobs(fleet *f, fleet_worker *worker) {
    for (fleet_job *job; (job = TAILQ_LAST(&worker->jobs, fleet_job_list));) {
        withdraw(f, job); /* A worker that was only frozen reads this when it wakes. */
        if (++job->n_losses >= FLEET_MAX_LOSSES) {
            job->state = FLEET_JOB_DOOMED;
            TAILQ_INSERT_HEAD(&f->doomed, job, next);
            continue;
        }
        job->state = FLEET_JOB_QUEUED;
        TAILQ_INSERT_HEAD(&f->queue, job, next);
        f->totals.queued++;
        f->totals.failovers++;
    }
}

void fleet_expire_jobs(fleet *f, uint64_t now_ns) {
    for (fleet_job *job; (job = TAILQ_FIRST(&f->doomed));)
        fail(f, job, FLEET_BROKEN, "Three workers were lost while serving this request, so it is not tried again.");
    for (fleet_job *job; (job = TAILQ_FIRST(&f->queue));) {
        if (now_ns <= MAX(job->queued_ns, f->had_worker_ns) + f->worker_wait_ns) break;
        fail(f, job, FLEET_UNAVAILABLE, "No worker is available: the last one was lost and none has taken its place.");
    }
}

static size_t n_known_tokens(const fleet_job *job) { return job->submit->n_tokens + job->emitted.n; }

/* Binding late keeps the queue's order and leaves jobs free to go to whichever worker can start them. */
static bool has_room(const fleet_worker *w) {
    if (w->state != FLEET_WORKER_READY) return false;
    return w->n_unstarted < FLEET_MIN_UNSTARTED ||
           (w->n_jobs < w->model->card->max_num_seqs && w->load.reserved_pages + w->unstarted_pages < w->load.pages);
}

static fleet_worker *choose_worker(fleet *f) {
    fleet_worker *best = NULL, *w;
    TAILQ_FOREACH(w, &f->workers, next)
        if (has_room(w) && (!best || w->n_jobs < best->n_jobs)) best = w;
    return best;
}

static void assign(fleet *f, fleet_job *job, fleet_worker *w) {
    detach(f, job);
    if (!f->free_slots.n) {
        vec_push(&f->free_slots, (uint32_t)f->slots.n);
        vec_push(&f->slots, NULL);
    }
    uint32_t slot = f->free_slots.at[--f->free_slots.n];
    f->slots.at[slot] = job;
    job->id = ++f->n_submissions << 32 | slot;
    job->state = FLEET_JOB_ASSIGNED;
    job->worker = w;
    job->started = false;
    job->n_pages = w->model->card->state_pages + DIV_UP(n_known_tokens(job), w->model->card->page_tokens);
    TAILQ_INSERT_TAIL(&w->jobs, job, next);
    w->n_jobs++;
    w->n_unstarted++;
    w->unstarted_pages += job->n_pages;
}

static bool send_submit(fleet *f, const fleet_job *job) {
    Pb__Submit submit = *job->submit;
    submit.id = job->id;
    submit.choice = job->choice;
    /* This worker's context may be shorter than that of the one whose card the request was checked against. */
    submit.max_tokens = MIN(submit.max_tokens, job->worker->model->card->max_model_len - submit.n_prompt);
    submit.min_tokens = MIN(submit.min_tokens, submit.max_tokens);
    uint32_t *joined = NULL;
    if (job->emitted.n) {
        submit.n_tokens = n_known_tokens(job);
        submit.tokens = joined = mem_resize(NULL, submit.n_tokens, sizeof *joined);
        memcpy(joined, job->submit->tokens, submit.n_prompt * sizeof *joined);
        memcpy(joined + submit.n_prompt, job->emitted.at, job->emitted.n * sizeof *joined);
    }
    Pb__ToWorker message = PB__TO_WORKER__INIT;
    message.body_case = PB__TO_WORKER__BODY_SUBMIT;
    message.submit = &submit;
    bool sent = f->io.send(f->io.context, job->worker->peer, &message);
    free(joined);
    return sent;
}

fleet_worker *fleet_place_jobs(fleet *f) {
    fleet_job *job;
    fleet_worker *w;
    while ((job = TAILQ_FIRST(&f->queue)) && (w = choose_worker(f))) {
        if (!served_model_interchangeable(job->model, w->model) ||
            n_known_tokens(job) >= w->model->card->max_model_len) {
            fail(f, job, FLEET_UNAVAILABLE, "The model was replaced by one that cannot continue this request.");
            continue;
        }
        assign(f, job, w);
        if (!send_submit(f, job)) return w;
    }
    return NULL;
}

static bool all_below(const uint32_t *ids, size_t n, uint32_t limit) {
    for (size_t i = 0; i < n; i++)
        if (ids[i] >= limit) return false;
    return true;
}

static bool output_fits(const fleet_job *job, const Pb__Output *out) {
    const Pb__Submit *submit = job->submit;
    size_t n_logprobs = submit->logprobs ? out->n_tokens : 0, n_top = n_logprobs * submit->top_logprobs;
    uint32_t n_vocab = job->model->card->n_vocab;
    return (unsigned)out->finish <= PB__OUTPUT__FINISH__ERROR && out->cached_tokens <= submit->n_prompt &&
           out->drafted <= LINK_MAX_DRAFTS && job->emitted.n + out->n_tokens <= submit->max_tokens &&
           out->n_logprobs == n_logprobs && out->n_top_tokens == n_top && out->n_top_logprobs == n_top &&
           all_below(out->tokens, out->n_tokens, n_vocab) && all_below(out->top_tokens, n_top, n_vocab);
}

static void take_output(fleet *f, fleet_job *job, const Pb__Output *out, uint64_t now_ns) {
    if (out->finish == PB__OUTPUT__FINISH__ERROR) {
        detach(f, job);
        job->handlers->failure(job, FLEET_BROKEN, *out->error ? out->error : "The worker failed this request.");
        return;
    }
    if (!output_fits(job, out)) {
        log_error("worker %s sent an output that does not fit its request", job->worker->id);
        fail(f, job, FLEET_BROKEN, "The worker sent a malformed output.");
        return;
    }
    if (!job->started) {
        leave_unstarted(job);
        job->started = true;
        if (job->paused) send_control(f, job, PB__CONTROL__ACTION__PAUSE);
    }
    for (size_t i = 0; i < out->n_tokens; i++) vec_push(&job->emitted, out->tokens[i]);
    if (out->finish != PB__OUTPUT__FINISH__NONE) detach(f, job);
    job->handlers->output(job, out, now_ns);
}

void fleet_take_step(fleet *f, fleet_worker *worker, const Pb__Step *step, uint64_t now_ns) {
    for (size_t i = 0; i < step->n_outputs; i++) {
        const Pb__Output *out = step->outputs[i];
        uint32_t slot = (uint32_t)out->id;
        fleet_job *job = slot < f->slots.n ? f->slots.at[slot] : NULL;
        if (job && job->id == out->id && job->worker == worker) take_output(f, job, out, now_ns);
    }
}
