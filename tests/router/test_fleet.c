/* The real fleet against simulated workers, network and clock. */
#include "common/log.h"
#include "common/util.h"
#include "router/fleet/fleet.h"
#include "tests/test.h"

#include <string.h>

enum { N_PEERS = 3, N_CLIENTS = 300, N_PROMPT = 5, N_OUTPUT = 12, N_VOCAB = 1000, MAX_NUM_SEQS = 32 };
#define WAIT_NS (60 * SECOND_NS)

typedef struct {
    uint64_t id;
    uint32_t client, n_output;
    bool started, paused;
} sequence;

typedef struct {
    link_peer peer; /* 0 while it is dead. */
    bool frozen, owes_card;
    uint64_t n_submitted;
    uint32_t pages; /* A sequence takes one. */
    VEC(sequence) sequences;
} worker;

typedef struct {
    fleet_job job;
    Pb__Submit submit;
    uint32_t n_received;
    enum { UNSENT, OPEN, FINISHED, CANCELLED, FAILED } state;
    fleet_failure failure;
} client;

static struct {
    fleet *fleet;
    worker workers[N_PEERS];
    client clients[N_CLIENTS];
    uint32_t n_sent, n_loads;
    link_peer last_peer;
    served_model *to_load;
    uint64_t now_ns;
} world;

static uint32_t token_at(uint32_t index, uint32_t position) { return (index * 31 + position * 7) % N_VOCAB; }

static void obey(worker *w, const Pb__Control *control) {
    if (w->frozen) return; /* So that it speaks of lost jobs when it thaws. */
    for (size_t i = 0; i < w->sequences.n; i++) {
        sequence *s = &w->sequences.at[i];
        if (s->id != control->id) continue;
        assert_true(s->started || control->action == PB__CONTROL__ACTION__CANCEL);
        s->paused = control->action == PB__CONTROL__ACTION__PAUSE;
        if (control->action == PB__CONTROL__ACTION__CANCEL) *s = w->sequences.at[--w->sequences.n];
    }
}

static bool deliver(void *context, link_peer to, const Pb__ToWorker *message) {
    (void)context;
    worker *w = world.workers;
    while (w < world.workers + N_PEERS && w->peer != to) w++;
    if (w == world.workers + N_PEERS) return false;
    w->owes_card |= message->body_case == PB__TO_WORKER__BODY_CARD_REQUEST;
    if (message->body_case == PB__TO_WORKER__BODY_CONTROL) obey(w, message->control);
    if (message->body_case != PB__TO_WORKER__BODY_SUBMIT) return true;
    const Pb__Submit *submit = message->submit;
    w->n_submitted++;
    uint32_t n_output = submit->n_tokens - submit->n_prompt;
    assert_int_equal(n_output, world.clients[submit->seed].n_received);
    for (uint32_t i = 0; i < n_output; i++) assert_int_equal(submit->tokens[N_PROMPT + i], token_at(submit->seed, i));
    vec_push(&w->sequences, (sequence){.id = submit->id, .client = submit->seed, .n_output = n_output});
    return true;
}

static void load_later(void *context, served_model *model) {
    (void)context;
    world.to_load = model;
    world.n_loads++;
}

static void ignore_wake(void *context) { (void)context; }

static void say(const worker *w, Pb__ToRouter__BodyCase kind, void *body) {
    Pb__ToRouter message = PB__TO_ROUTER__INIT;
    message.body_case = kind;
    message.status = body;
    uint8_t bytes[16384];
    assert_true(pb__to_router__get_packed_size(&message) <= sizeof bytes);
    size_t n = pb__to_router__pack(&message, bytes);
    link_event event = {.kind = LINK_MESSAGE, .peer = w->peer, .to_router = pb__to_router__unpack(NULL, n, bytes)};
    fleet_receive(world.fleet, &event, world.now_ns);
}

static void say_status_and_card(worker *w) {
    Pb__Load load = PB__LOAD__INIT;
    load.pages = w->pages;
    load.submitted = w->n_submitted;
    for (size_t i = 0; i < w->sequences.n; i++) load.reserved_pages += w->sequences.at[i].started;
    load.running = load.reserved_pages;
    load.waiting_pages = load.waiting = w->sequences.n - load.running;
    Pb__Status status = PB__STATUS__INIT;
    status.protocol = LINK_PROTOCOL;
    status.load = &load;
    say(w, PB__TO_ROUTER__BODY_STATUS, &status);
    if (!w->owes_card) return;
    Pb__Sampling defaults = PB__SAMPLING__INIT;
    defaults.repetition_penalty = 1;
    Pb__Card card = PB__CARD__INIT;
    card.name = card.fingerprint = "sim";
    card.n_vocab = N_VOCAB;
    card.max_model_len = card.page_tokens = 64;
    card.max_num_seqs = MAX_NUM_SEQS;
    card.step_tokens = 4096;
    card.defaults = &defaults;
    w->owes_card = false;
    say(w, PB__TO_ROUTER__BODY_CARD, &card);
}

static void say_step(worker *w) {
    Pb__Output outputs[MAX_NUM_SEQS], *pointers[MAX_NUM_SEQS];
    uint32_t tokens[MAX_NUM_SEQS];
    Pb__Step step = PB__STEP__INIT;
    step.outputs = pointers;
    size_t n_kept = 0;
    for (size_t i = 0; i < w->sequences.n; i++) {
        sequence s = w->sequences.at[i];
        if (step.n_outputs < MIN(w->pages, MAX_NUM_SEQS) && !s.paused) {
            Pb__Output *out = pointers[step.n_outputs] = &outputs[step.n_outputs];
            *out = (Pb__Output)PB__OUTPUT__INIT;
            out->id = s.id;
            out->started = !s.started;
            out->n_tokens = 1;
            out->tokens = &tokens[step.n_outputs++];
            *out->tokens = token_at(s.client, s.n_output++);
            if (s.n_output == N_OUTPUT) out->finish = PB__OUTPUT__FINISH__LENGTH;
            s.started = true;
        }
        if (s.n_output < N_OUTPUT) w->sequences.at[n_kept++] = s;
    }
    w->sequences.n = n_kept;
    say(w, PB__TO_ROUTER__BODY_STEP, &step);
}

static void end_client(client *c, int ending) {
    assert_int_equal(c->state, OPEN);
    c->state = ending;
    fleet_cancel(world.fleet, &c->job);
}

static void take_output(fleet_job *job, const Pb__Output *output, uint64_t now_ns) {
    (void)now_ns;
    client *c = (client *)job;
    assert_int_equal(c->state, OPEN);
    assert_int_equal(output->tokens[0], token_at(c->submit.seed, c->n_received++));
    assert_int_equal(output->finish != PB__OUTPUT__FINISH__NONE, c->n_received == N_OUTPUT);
    if (output->finish) end_client(c, FINISHED);
}

static void take_failure(fleet_job *job, fleet_failure kind, const char *message) {
    assert_true(*message);
    ((client *)job)->failure = kind;
    end_client((client *)job, FAILED);
}

static void send_requests(uint32_t n) {
    static const fleet_job_handlers handlers = {take_output, take_failure};
    static uint32_t prompt[N_PROMPT];
    static const prefix_keys no_keys;
    for (; n && world.n_sent < N_CLIENTS; n--) {
        client *c = &world.clients[world.n_sent];
        c->submit = (Pb__Submit)PB__SUBMIT__INIT;
        c->submit.seed = world.n_sent++;
        c->submit.tokens = prompt;
        c->submit.n_tokens = c->submit.n_prompt = N_PROMPT;
        c->submit.max_tokens = N_OUTPUT;
        c->job = (fleet_job){.submit = &c->submit,
                             .keys = &no_keys,
                             .model = fleet_catalog(world.fleet)->entries.at[0].model,
                             .handlers = &handlers};
        c->state = OPEN;
        fleet_add(world.fleet, &c->job, world.now_ns);
    }
    fleet_dispatch(world.fleet, world.now_ns);
}

static void start_worker(worker *w, uint32_t pages) {
    w->peer = ++world.last_peer;
    w->pages = pages;
}

static void kill_worker(worker *w, bool is_noticed) {
    link_event event = {.kind = LINK_DROPPED, .peer = w->peer};
    free(w->sequences.at);
    *w = (worker){0};
    if (is_noticed) fleet_receive(world.fleet, &event, world.now_ns);
}

static void check_books(void) {
    size_t n_open = 0, n_placed = fleet_count(world.fleet).queued;
    for (uint32_t i = 0; i < world.n_sent; i++) n_open += world.clients[i].state == OPEN;
    for (const fleet_worker *w = NULL; (w = fleet_next_worker(world.fleet, w));) {
        uint32_t n_jobs = 0;
        const fleet_job *job;
        TAILQ_FOREACH(job, &w->jobs, next) n_jobs++;
        assert_int_equal(w->n_jobs, n_jobs);
        n_placed += n_jobs;
    }
    assert_int_equal(n_placed, n_open);
}

static void run_ticks(int n) {
    for (; n; n--) {
        world.now_ns += FLEET_TICK_MS * MS_NS;
        for (worker *w = world.workers; w < world.workers + N_PEERS; w++) {
            if (!w->peer || w->frozen) continue;
            say_step(w);
            say_status_and_card(w);
        }
        if (world.to_load) fleet_loaded(world.fleet, world.to_load, served_model_load(world.to_load));
        world.to_load = NULL;
        fleet_tick(world.fleet, world.now_ns);
        fleet_dispatch(world.fleet, world.now_ns);
        check_books();
    }
}

static void open_world(uint32_t pages) {
    memset(&world, 0, sizeof world);
    world.fleet =
        fleet_new(&(fleet_io){NULL, deliver, load_later, ignore_wake}, &(fleet_config){WAIT_NS, 100 * WAIT_NS, 1});
    start_worker(world.workers, pages);
    run_ticks(1);
}

static void close_world(void) {
    for (uint32_t i = 0; i < world.n_sent; i++) fleet_cancel(world.fleet, &world.clients[i].job);
    for (int i = 0; i < N_PEERS; i++) kill_worker(&world.workers[i], false);
    fleet_free(world.fleet);
}

TEST(a_burst_fills_a_batch_at_once_but_not_a_small_pool) {
    const uint32_t cases[][2] = {{1000, MAX_NUM_SEQS}, {20, 20}, {1, FLEET_MIN_WAITING}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        open_world(cases[i][0]);
        send_requests(100);
        assert_int_equal(world.workers[0].sequences.n, cases[i][1]);
        close_world();
    }
}

TEST(jobs_time_out_only_while_there_is_no_worker) {
    enum { WAIT_TICKS = WAIT_NS / (FLEET_TICK_MS * MS_NS) };
    open_world(0);
    send_requests(20);
    run_ticks(2 * WAIT_TICKS);
    kill_worker(world.workers, true);
    run_ticks(WAIT_TICKS);
    assert_int_equal(fleet_count(world.fleet).queued, 20);
    send_requests(1);
    run_ticks(1);
    assert_int_equal(fleet_count(world.fleet).queued, 1);
    assert_int_equal(world.clients[0].state, FAILED);
    assert_int_equal(world.clients[0].failure, FLEET_UNAVAILABLE);
    close_world();
}

static void disturb(uint64_t *rng) {
    worker *w = &world.workers[rng_below(rng, N_PEERS)];
    uint32_t dice = rng_below(rng, 100);
    if (!w->peer && dice < 50)
        start_worker(w, 1 + dice);
    else if (w->peer && dice < 4)
        kill_worker(w, dice % 2);
    else if (w->peer && dice < 12)
        w->frozen = !w->frozen;
    send_requests(rng_below(rng, 4));
    client *c = &world.clients[rng_below(rng, N_CLIENTS)];
    if (c->state == OPEN && dice % 2)
        end_client(c, CANCELLED);
    else if (c->state == OPEN)
        fleet_pause(world.fleet, &c->job, !c->job.paused);
}

TEST(every_token_arrives_once_through_any_faults) {
    uint64_t n_failovers = 0;
    for (uint64_t seed = 0; seed < 100; seed++) {
        uint64_t rng = seed;
        open_world(16);
        for (int tick = 0; tick < 200; tick++) {
            disturb(&rng);
            run_ticks(1);
        }
        for (worker *w = world.workers; w < world.workers + N_PEERS; w++)
            if (w->frozen || !w->peer) kill_worker(w, true), start_worker(w, 16);
        for (uint32_t i = 0; i < world.n_sent; i++) fleet_pause(world.fleet, &world.clients[i].job, false);
        for (worker *w = world.workers; w < world.workers + N_PEERS; w++)
            for (size_t i = 0; i < w->sequences.n; i++) w->sequences.at[i].paused = false;
        run_ticks(400);
        for (const client *c = world.clients; c < world.clients + world.n_sent; c++)
            if (c->state == OPEN || c->state == FAILED)
                fail_msg("seed %d: request %d did not finish", (int)seed, (int)c->submit.seed);
        assert_int_equal(world.n_loads, 1);
        n_failovers += fleet_count(world.fleet).failovers;
        close_world();
    }
    assert_true(n_failovers > 1000);
}

int main(void) {
    log_setup("test", LOG_LEVEL_ERROR);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_burst_fills_a_batch_at_once_but_not_a_small_pool),
        cmocka_unit_test(jobs_time_out_only_while_there_is_no_worker),
        cmocka_unit_test(every_token_arrives_once_through_any_faults),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
