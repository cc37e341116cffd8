/* The fleet's members. A Status introduces a worker, its Card makes it ready, and silence or a drop removes it.
 * One that speaks again after that is a newcomer. */
#include "router/fleet/internal.h"

#include "common/log.h"
#include "common/util.h"

fleet *fleet_new(const fleet_io *io, uint64_t worker_wait_ns) {
    fleet *f = mem_zalloc(1, sizeof *f);
    f->io = *io;
    f->worker_wait_ns = worker_wait_ns;
    TAILQ_INIT(&f->workers);
    TAILQ_INIT(&f->queue);
    TAILQ_INIT(&f->doomed);
    return f;
}

static void free_worker(fleet_worker *w) {
    served_model_release(w->model);
    free(w->id);
    free(w->host);
    free(w->device);
    free(w);
}

void fleet_free(fleet *f) {
    if (!f) return;
    for (fleet_worker *w = TAILQ_FIRST(&f->workers), *after; w; w = after) {
        after = TAILQ_NEXT(w, next);
        free_worker(w);
    }
    served_model_release(f->model);
    free(f->resets.at);
    free(f->slots.at);
    free(f->free_slots.at);
    free(f);
}

static void lose(fleet *f, fleet_worker *w, const char *why) {
    if (w->state == FLEET_WORKER_READY) {
        log_warn("worker %s is lost, with %u requests: %s", w->id, w->n_jobs, why);
        f->totals.lost_workers++;
    }
    fleet_recall_jobs(f, w);
    TAILQ_REMOVE(&f->workers, w, next);
    free_worker(w);
}

/* The worker stays listed until it exits, so that its heartbeats do not introduce it again and again. */
static void refuse(fleet *f, fleet_worker *w, const char *why) {
    if (w->state != FLEET_WORKER_REFUSED) log_warn("worker %s is refused: %s", w->id, why);
    w->state = FLEET_WORKER_REFUSED;
    fleet_recall_jobs(f, w);
    Pb__Refusal refusal = PB__REFUSAL__INIT;
    refusal.reason = (char *)why;
    Pb__ToWorker message = PB__TO_WORKER__INIT;
    message.body_case = PB__TO_WORKER__BODY_REFUSAL;
    message.refusal = &refusal;
    f->io.send(f->io.context, w->peer, &message);
}

static void introduce(fleet *f, link_peer peer, const Pb__Status *status) {
    fleet_worker *w = mem_zalloc(1, sizeof *w);
    *w = (fleet_worker){.peer = peer, .pid = status->pid};
    w->id = mem_printf("%.128s", status->id);
    w->host = mem_printf("%.255s", status->host);
    w->device = mem_printf("%.255s", status->device);
    if (status->load) w->load = *status->load;
    TAILQ_INIT(&w->jobs);
    TAILQ_INSERT_TAIL(&f->workers, w, next);
    if (status->protocol != LINK_PROTOCOL) {
        errmsg why;
        err_set(&why, "it speaks protocol %u, and this router %d", status->protocol, LINK_PROTOCOL);
        refuse(f, w, why.text);
        return;
    }
    Pb__CardRequest request = PB__CARD_REQUEST__INIT;
    Pb__ToWorker message = PB__TO_WORKER__INIT;
    message.body_case = PB__TO_WORKER__BODY_CARD_REQUEST;
    message.card_request = &request;
    if (!f->io.send(f->io.context, peer, &message)) lose(f, w, "it cannot be reached");
}

static uint64_t growth(uint64_t before, uint64_t after) { return after > before ? after - before : 0; }

static void take_load(fleet *f, fleet_worker *w, const Pb__Load *load) {
    if (!load || load->steps < w->load.steps) return; /* A heartbeat can be older than the step before it. */
    f->totals.steps += growth(w->load.steps, load->steps);
    f->totals.parks += growth(w->load.parks, load->parks);
    f->totals.tokens_without_snapshot += growth(w->load.tokens_without_snapshot, load->tokens_without_snapshot);
    w->load = *load;
}

/* Moves a worker on if its model has been loaded. */
static void settle(fleet *f, fleet_worker *w) {
    if (w->model->state == SERVED_MODEL_LOADING) return;
    if (w->model->state == SERVED_MODEL_UNUSABLE) {
        refuse(f, w, w->model->problem.text);
    } else if (fleet_count(f).workers && !served_model_interchangeable(f->model, w->model)) {
        refuse(f, w, "its model is not the one that the other workers serve");
    } else {
        served_model *earlier = f->model;
        f->model = served_model_retain(w->model);
        served_model_release(earlier);
        w->state = FLEET_WORKER_READY;
        log_info("worker %s is ready: %s on %s", w->id, w->model->card->name, w->device);
    }
}

static served_model *find_model(const fleet *f, const Pb__Card *card) {
    if (f->model && served_model_matches(f->model, card)) return f->model;
    const fleet_worker *w;
    TAILQ_FOREACH(w, &f->workers, next)
        if (w->model && served_model_matches(w->model, card)) return w->model;
    return NULL;
}

static void take_card(fleet *f, fleet_worker *w, Pb__ToRouter *message) {
    if (w->state != FLEET_WORKER_LOADING || w->model) return;
    errmsg why;
    if (!served_model_check(message->card, &why)) {
        refuse(f, w, why.text);
        return;
    }
    served_model *known = find_model(f, message->card);
    if (known) {
        w->model = served_model_retain(known);
        settle(f, w);
        return;
    }
    w->model = served_model_new(message->card);
    message->card = NULL;
    f->io.load(f->io.context, served_model_retain(w->model));
}

void fleet_loaded(fleet *f, served_model *model, bool usable) {
    model->state = usable ? SERVED_MODEL_READY : SERVED_MODEL_UNUSABLE;
    fleet_worker *w;
    TAILQ_FOREACH(w, &f->workers, next)
        if (w->model == model && w->state == FLEET_WORKER_LOADING) settle(f, w);
    served_model_release(model);
}

static void take_message(fleet *f, fleet_worker *w, Pb__ToRouter *message, uint64_t now_ns) {
    w->silent_ticks = 0;
    switch (message->body_case) {
    case PB__TO_ROUTER__BODY_STATUS: take_load(f, w, message->status->load); break;
    case PB__TO_ROUTER__BODY_CARD: take_card(f, w, message); break;
    case PB__TO_ROUTER__BODY_CACHE_RESET: w->reset_done = MAX(w->reset_done, message->cache_reset->id); break;
    case PB__TO_ROUTER__BODY_STEP:
        take_load(f, w, message->step->load);
        fleet_take_step(f, w, message->step, now_ns);
        break;
    default: break;
    }
}

void fleet_receive(fleet *f, link_event *event, uint64_t now_ns) {
    fleet_worker *w;
    TAILQ_FOREACH(w, &f->workers, next)
        if (w->peer == event->peer) break;
    if (!w) {
        if (event->kind == LINK_MESSAGE && event->to_router->body_case == PB__TO_ROUTER__BODY_STATUS)
            introduce(f, event->peer, event->to_router->status);
    } else if (event->kind == LINK_DROPPED) {
        lose(f, w, "its connection closed");
    } else if (event->kind == LINK_GARBLED) {
        refuse(f, w, "it sent bytes that are not a message"); /* They may have held tokens. */
    } else {
        take_message(f, w, event->to_router, now_ns);
    }
    link_message_free(event->message);
}

/* Silence is counted in ticks and not in time, so that a router that was itself held up blames no worker. */
void fleet_tick(fleet *f, uint64_t now_ns) {
    if (fleet_count(f).workers) f->had_worker_ns = now_ns;
    for (fleet_worker *w = TAILQ_FIRST(&f->workers), *after; w; w = after) {
        after = TAILQ_NEXT(w, next);
        if (++w->silent_ticks > FLEET_SILENT_TICKS) lose(f, w, "its heartbeats stopped");
    }
}

void fleet_reset_caches(fleet *f, void (*done)(void *context), void *context) {
    Pb__CacheReset reset = PB__CACHE_RESET__INIT;
    reset.id = ++f->n_resets;
    Pb__ToWorker message = PB__TO_WORKER__INIT;
    message.body_case = PB__TO_WORKER__BODY_CACHE_RESET;
    message.cache_reset = &reset;
    fleet_worker *w;
    TAILQ_FOREACH(w, &f->workers, next)
        if (w->state != FLEET_WORKER_REFUSED && f->io.send(f->io.context, w->peer, &message)) w->reset_asked = reset.id;
    vec_push(&f->resets, (fleet_reset){reset.id, done, context});
    f->io.wake(f->io.context);
}

void fleet_forget_reset(fleet *f, const void *context) {
    for (size_t i = f->resets.n; i-- > 0;)
        if (f->resets.at[i].context == context) f->resets.at[i] = f->resets.at[--f->resets.n];
}

static bool reset_is_done(const fleet *f, uint64_t id) {
    const fleet_worker *w;
    TAILQ_FOREACH(w, &f->workers, next)
        if (w->state != FLEET_WORKER_REFUSED && w->reset_asked >= id && w->reset_done < id) return false;
    return true;
}

static void finish_resets(fleet *f) {
    for (size_t i = f->resets.n; i-- > 0;) {
        fleet_reset reset = f->resets.at[i];
        if (!reset_is_done(f, reset.id)) continue;
        f->resets.at[i] = f->resets.at[--f->resets.n];
        reset.done(reset.context);
    }
}

void fleet_dispatch(fleet *f, uint64_t now_ns) {
    for (fleet_worker *w; (w = fleet_place_jobs(f));) lose(f, w, "it cannot be reached");
    if (fleet_count(f).workers) f->had_worker_ns = now_ns;
    fleet_expire_jobs(f, now_ns);
    finish_resets(f);
}

served_model *fleet_model(const fleet *f) { return f->model; }

fleet_totals fleet_count(const fleet *f) {
    fleet_totals totals = f->totals;
    const fleet_worker *w;
    TAILQ_FOREACH(w, &f->workers, next) {
        if (w->state != FLEET_WORKER_READY) continue;
        totals.workers++;
        totals.running += w->load.running;
        totals.waiting += w->load.waiting;
        totals.pages += w->load.pages;
        totals.reserved_pages += w->load.reserved_pages;
        totals.cached_pages += w->load.cached_pages;
    }
    return totals;
}

const fleet_worker *fleet_next_worker(const fleet *f, const fleet_worker *after) {
    return after ? TAILQ_NEXT(after, next) : TAILQ_FIRST(&f->workers);
}
