/* The step loop holds the link, except while a step runs. A second thread then sends the heartbeats, so that a busy
 * worker does not look dead; and it ends the process when the loop stops turning, so that a hung one does not look
 * alive. */
#include "worker/worker.h"

#include "common/log.h"
#include "common/util.h"
#include "worker/engine.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/random.h>
#include <unistd.h>

enum { HEARTBEAT_MS = 250, CPU_STEP_TIMEOUT_SECONDS = 600, GPU_STEP_TIMEOUT_SECONDS = 60 };

typedef struct {
    device dev;
    engine *engine;
    int step_timeout_seconds;
    atomic_uint n_turns;
    atomic_bool stopping;
    bool refused;

    pthread_mutex_t lock; /* Guards the rest. */
    link_end *link;
    bool card_wanted;
    bool introduced;
    uint64_t heartbeat_due_ns;
    Pb__Load load;
    char id[16], host[HOST_NAME_MAX + 1];
} worker;

static bool send_body(worker *w, Pb__ToRouter__BodyCase kind, const void *body) {
    Pb__ToRouter message = PB__TO_ROUTER__INIT;
    message.body_case = kind;
    message.status = (Pb__Status *)body; /* Every member of the union is a pointer. */
    return link_send(w->link, LINK_ROUTER, &message.base);
}

static void send_heartbeat(worker *w) {
    if (w->introduced && clock_ns() < w->heartbeat_due_ns) return;
    Pb__Status status = PB__STATUS__INIT;
    status.protocol = LINK_PROTOCOL;
    status.id = w->id;
    status.host = w->host;
    status.pid = (uint32_t)getpid();
    status.device = w->dev.info.name;
    status.load = &w->load;
    w->introduced = send_body(w, PB__TO_ROUTER__BODY_STATUS, &status);
    w->heartbeat_due_ns = clock_ns() + HEARTBEAT_MS * MS_NS;
}

/* Counts its own ticks, not the clock's, so that a process that was suspended is not taken for hung. */
static void *watch(void *context) {
    worker *w = context;
    unsigned n_turns = 0;
    for (int stuck_ms = 0; !w->stopping; usleep(HEARTBEAT_MS * 1000)) {
        stuck_ms = w->n_turns == n_turns ? stuck_ms + HEARTBEAT_MS : 0;
        n_turns = w->n_turns;
        if (stuck_ms > w->step_timeout_seconds * 1000) {
            log_error("a step has taken over %d s (--step-timeout); exiting as hung", w->step_timeout_seconds);
            _exit(WORKER_LOST);
        }
        if (pthread_mutex_trylock(&w->lock)) continue;
        send_heartbeat(w);
        pthread_mutex_unlock(&w->lock);
    }
    return NULL;
}

static void submit(worker *w, const Pb__Submit *message) {
    errmsg err;
    if (engine_submit(w->engine, message, &err)) return;
    Pb__Output output = PB__OUTPUT__INIT, *outputs = &output;
    output.id = message->id;
    output.finish = PB__OUTPUT__FINISH__ERROR;
    output.error = err.text;
    Pb__Step step = PB__STEP__INIT;
    step.n_outputs = 1;
    step.outputs = &outputs;
    step.load = &w->load;
    send_body(w, PB__TO_ROUTER__BODY_STEP, &step);
}

static void handle(worker *w, const Pb__ToWorker *message, errmsg *err) {
    switch (message->body_case) {
    case PB__TO_WORKER__BODY_CARD_REQUEST: w->card_wanted = true; break;
    case PB__TO_WORKER__BODY_SUBMIT: submit(w, message->submit); break;
    case PB__TO_WORKER__BODY_CONTROL: engine_control(w->engine, message->control->id, message->control->action); break;
    case PB__TO_WORKER__BODY_CACHE_RESET:
        engine_reset_cache(w->engine);
        send_body(w, PB__TO_ROUTER__BODY_CACHE_RESET, message->cache_reset);
        break;
    case PB__TO_WORKER__BODY_REFUSAL:
        w->refused = true;
        err_set(err, "the router cannot use this worker: %s", message->refusal->reason);
        break;
    default: log_warn("ignored a message of an unknown kind from the router");
    }
}

static void forget_router(worker *w) {
    Pb__Load load = engine_load(w->engine);
    if (load.running + load.waiting) log_warn("lost the router; dropping its %u requests", load.running + load.waiting);
    engine_cancel_all(w->engine);
    w->introduced = false;
}

/* A lost router's last messages may follow the news of its loss, so its requests are dropped at the end. The card goes
 * after that: a new router submits nothing before it has one. */
static void receive(worker *w, errmsg *err) {
    bool dropped = false;
    for (link_event event; link_receive(w->link, &event); link_message_free(event.message)) {
        if (event.kind == LINK_MESSAGE) handle(w, event.to_worker, err);
        if (event.kind == LINK_GARBLED) log_warn("ignored a garbled message from the router");
        dropped |= event.kind == LINK_DROPPED;
    }
    if (dropped) forget_router(w);
    if (w->card_wanted) send_body(w, PB__TO_ROUTER__BODY_CARD, engine_card(w->engine));
    w->card_wanted = false;
}

static void await_message(worker *w) {
    zmq_pollitem_t items[LINK_N_POLL_ITEMS];
    link_poll_items(w->link, items);
    zmq_poll(items, LINK_N_POLL_ITEMS, w->introduced ? HEARTBEAT_MS : HEARTBEAT_MS / 5);
}

/* Returns when the device is lost, or the router refuses the worker. */
static void serve(worker *w, errmsg *err) {
    for (Pb__Step *step = NULL;; w->n_turns++) {
        pthread_mutex_lock(&w->lock);
        if (!step) await_message(w);
        if (step && w->introduced) send_body(w, PB__TO_ROUTER__BODY_STEP, step);
        receive(w, err);
        w->load = engine_load(w->engine);
        send_heartbeat(w);
        pthread_mutex_unlock(&w->lock);
        if (w->refused || !engine_step(w->engine, &step, err)) return;
    }
}

static bool start(worker *w, const worker_config *config, const char *router_address, errmsg *err) {
    uint64_t start_ns = clock_ns();
    if (!(w->link = link_dial(router_address, err))) return false;
    if (!device_open(&w->dev, config->device, config->n_threads, err)) return false;
    log_info("loading %s on %s", config->model, w->dev.info.name);
    if (!(w->engine = engine_new(config, &w->dev, err))) return false;
    const Pb__Card *card = engine_card(w->engine);
    log_info("loaded in %.1f s: context %u, fingerprint %s", (double)(clock_ns() - start_ns) / SECOND_NS,
             card->max_model_len, card->fingerprint);

    uint32_t random = 0;
    CHECK(getrandom(&random, sizeof random, 0) == sizeof random);
    snprintf(w->id, sizeof w->id, "w-%08" PRIx32, random);
    gethostname(w->host, sizeof w->host - 1);
    w->load = engine_load(w->engine);
    w->step_timeout_seconds = config->step_timeout_seconds ? config->step_timeout_seconds
                              : w->dev.info.host_memory    ? CPU_STEP_TIMEOUT_SECONDS
                                                           : GPU_STEP_TIMEOUT_SECONDS;
    return true;
}

int worker_run(const worker_config *config, const char *router_address, errmsg *err) {
    worker w = {.lock = PTHREAD_MUTEX_INITIALIZER};
    bool started = start(&w, config, router_address, err);
    if (started) {
        pthread_t watchdog;
        CHECK(!pthread_create(&watchdog, NULL, watch, &w));
        serve(&w, err);
        w.stopping = true;
        pthread_join(watchdog, NULL);
    }
    link_free(w.link);
    engine_free(w.engine);
    device_close(&w.dev);
    return started && (!w.refused || w.load.steps) ? WORKER_LOST : WORKER_DID_NOT_START;
}
