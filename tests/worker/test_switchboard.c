/* A real engine, shared by routers that the test plays. */
#include "common/log.h"
#include "common/util.h"
#include "tests/test.h"
#include "tests/worker/harness.h"
#include "worker/switchboard.h"

enum { A, B, N_ROUTERS, N_OUTPUT = 12, ID = 7, DRAIN_SECONDS = 25 };

/* What a router has been told. */
typedef struct {
    id_vec tokens;
    int n_finished, n_errors, n_steps, n_heartbeats;
    Pb__Load load;
    Pb__Phase phase;
    Pb__Claimant claimant;
    bool stopping;
} hearing;

static rig the_rig;
static switchboard *board;
static hearing heard[N_ROUTERS];
static job jobs[N_ROUTERS], alone[N_ROUTERS];
static uint64_t now_ns;

static void hear(void *context UNUSED, link_peer to, const Pb__ToRouter *message) {
    hearing *h = &heard[to];
    if (message->body_case == PB__TO_ROUTER__BODY_STATUS) {
        h->n_heartbeats++;
        h->phase = message->status->phase;
        h->claimant = message->status->claimant;
        h->stopping = message->status->stopping;
    }
    if (message->body_case != PB__TO_ROUTER__BODY_STEP) return;
    if (message->step->load) h->n_steps++, h->load = *message->step->load;
    for (size_t i = 0; i < message->step->n_outputs; i++) {
        const Pb__Output *out = message->step->outputs[i];
        assert_int_equal(out->id, ID);
        for (size_t j = 0; j < out->n_tokens; j++) vec_push(&h->tokens, out->tokens[j]);
        h->n_finished += out->finish == PB__OUTPUT__FINISH__LENGTH;
        h->n_errors += out->finish == PB__OUTPUT__FINISH__ERROR;
    }
}

static void pass(uint64_t ms) { switchboard_tick(board, now_ns += ms * MS_NS); }

static void say(link_peer from, Pb__ToWorker__BodyCase kind, void *body) {
    Pb__ToWorker message = PB__TO_WORKER__INIT;
    message.body_case = kind;
    message.submit = body;
    switchboard_take(board, &(link_event){.kind = LINK_MESSAGE, .peer = from, .to_worker = &message}, now_ns);
    pass(0);
}

static void ask_for_card(link_peer from) { say(from, PB__TO_WORKER__BODY_CARD_REQUEST, NULL); }

static void submit(link_peer from) {
    Pb__Submit message = jobs[from].submit;
    message.id = ID;
    message.tokens = jobs[from].tokens.at;
    message.n_tokens = jobs[from].tokens.n;
    say(from, PB__TO_WORKER__BODY_SUBMIT, &message);
}

static void order_drain(link_peer from, bool resume, int seconds) {
    say(from, PB__TO_WORKER__BODY_DRAIN, &(Pb__Drain){.resume = resume, .seconds = seconds});
}

static bool step(void) {
    Pb__Step *done;
    errmsg err;
    assert_true(engine_step(the_rig.engine, &done, &err));
    if (done) switchboard_deliver(board, done);
    pass(0);
    return done;
}

static void expect_whole_output(link_peer router) {
    while (step()) continue;
    assert_int_equal(heard[router].n_finished, 1);
    assert_int_equal(heard[router].tokens.n, N_OUTPUT);
    assert_memory_equal(heard[router].tokens.at, alone[router].tokens.at + alone[router].submit.n_prompt,
                        N_OUTPUT * sizeof(uint32_t));
}

static void expect_phase(Pb__Phase phase) {
    for (int i = 0; i < N_ROUTERS; i++) assert_int_equal(heard[i].phase, phase);
    assert_int_equal(switchboard_is_serving(board), phase == PB__PHASE__SERVING);
}

/* Both routers have a request under way, with the same id. */
static int start(void **state UNUSED) {
    switchboard_config config = {.send = hear, .identity = PB__STATUS__INIT, .drain_seconds = DRAIN_SECONDS};
    board = switchboard_new(the_rig.engine, &config);
    for (link_peer i = 0; i < N_ROUTERS; i++) {
        switchboard_take(board, &(link_event){.kind = LINK_CONNECTED, .peer = i, .address = "test"}, now_ns);
        assert_int_equal(switchboard_is_serving(board), i > 0);
        ask_for_card(i);
        submit(i);
    }
    assert_true(step());
    return 0;
}

static int stop(void **state UNUSED) {
    engine_cancel_all(the_rig.engine);
    switchboard_free(board);
    for (int i = 0; i < N_ROUTERS; i++) {
        free(heard[i].tokens.at);
        heard[i] = (hearing){0};
    }
    return 0;
}

TEST(each_router_gets_its_own_outputs_and_the_whole_load) {
    assert_int_equal(heard[A].load.running, 2);
    assert_int_equal(heard[B].load.submitted, 1);
    submit(A);
    assert_int_equal(heard[A].n_errors, 1);
    expect_whole_output(A);
    expect_whole_output(B);
}

TEST(a_cancel_reaches_only_the_senders_request) {
    say(A, PB__TO_WORKER__BODY_CONTROL, &(Pb__Control){.id = ID, .action = PB__CONTROL__ACTION__CANCEL});
    expect_whole_output(B);
    assert_int_equal(heard[A].tokens.n, 1);
    assert_int_equal(heard[A].n_steps, heard[B].n_steps);
}

TEST(a_paused_request_is_no_work) {
    say(A, PB__TO_WORKER__BODY_CONTROL, &(Pb__Control){.id = ID, .action = PB__CONTROL__ACTION__PAUSE});
    assert_true(switchboard_has_work(board));
    expect_whole_output(B);
    assert_false(switchboard_has_work(board));
    say(A, PB__TO_WORKER__BODY_CONTROL, &(Pb__Control){.id = ID, .action = PB__CONTROL__ACTION__RESUME});
    expect_whole_output(A);
}

TEST(losing_a_router_drops_only_its_requests) {
    switchboard_take(board, &(link_event){.kind = LINK_DROPPED, .peer = A}, now_ns);
    assert_int_equal(engine_load(the_rig.engine).running, 1);
    expect_whole_output(B);
    assert_int_equal(heard[A].n_steps, 1);
}

TEST(a_worker_that_returns_late_starts_afresh_with_that_router) {
    ask_for_card(A);
    assert_int_equal(engine_load(the_rig.engine).running, 1);
    heard[A].tokens.n = 0;
    submit(A);
    expect_whole_output(A);
    expect_whole_output(B);
}

TEST(one_refusal_leaves_the_other_router_served) {
    const char *reason;
    say(A, PB__TO_WORKER__BODY_REFUSAL, &(Pb__Refusal){.reason = "too new"});
    assert_int_equal(switchboard_n_refusals(board, &reason), 1);
    assert_string_equal(reason, "too new");
    assert_true(switchboard_is_serving(board));
    expect_whole_output(B);
    assert_int_equal(heard[A].tokens.n, 1);
}

TEST(a_drain_is_told_to_all_and_any_router_can_end_it) {
    order_drain(A, false, -1);
    pass(DRAIN_SECONDS * 1000 - 1);
    expect_phase(PB__PHASE__DRAINING);
    pass(1);
    expect_phase(PB__PHASE__DRAINED);
    assert_false(switchboard_has_stopped(board, now_ns + 60 * SECOND_NS));
    order_drain(B, true, 0);
    expect_phase(PB__PHASE__SERVING);
    order_drain(B, false, 100);
    order_drain(A, false, 0);
    expect_phase(PB__PHASE__DRAINED);
}

TEST(a_stop_waits_for_its_requests_and_cannot_be_resumed) {
    switchboard_stop(board, DRAIN_SECONDS, now_ns);
    order_drain(A, true, 0);
    expect_phase(PB__PHASE__DRAINING);
    assert_true(heard[B].stopping);
    assert_false(switchboard_has_stopped(board, now_ns + 2 * SECOND_NS));
    expect_whole_output(A);
    expect_phase(PB__PHASE__DRAINED);
    assert_false(switchboard_has_stopped(board, now_ns));
    assert_true(switchboard_has_stopped(board, now_ns + SECOND_NS));
}

TEST(a_claim_has_one_holder_and_lapses_only_when_no_renewal_can_be_waiting) {
    say(A, PB__TO_WORKER__BODY_CLAIM, NULL);
    say(B, PB__TO_WORKER__BODY_CLAIM, NULL);
    pass(10 * LINK_CLAIM_MS);
    say(A, PB__TO_WORKER__BODY_CLAIM, NULL);
    switchboard_caught_up(board, now_ns);
    pass(LINK_CLAIM_MS);
    assert_int_equal(heard[A].claimant, PB__CLAIMANT__THIS_ROUTER);
    assert_int_equal(heard[B].claimant, PB__CLAIMANT__ANOTHER_ROUTER);
    switchboard_caught_up(board, now_ns);
    pass(0);
    assert_int_equal(heard[B].claimant, PB__CLAIMANT__NOBODY);
}

TEST(heartbeats_go_on_while_a_backlog_of_messages_is_read) {
    Pb__ToWorker message = {.body_case = PB__TO_WORKER__BODY_CONTROL, .control = &(Pb__Control){.id = ID + 1}};
    int n_before = heard[B].n_heartbeats;
    for (int i = 0; i < 3; i++)
        switchboard_take(board, &(link_event){.kind = LINK_MESSAGE, .peer = A, .to_worker = &message},
                         now_ns += SWITCHBOARD_HEARTBEAT_MS * MS_NS);
    assert_int_equal(heard[B].n_heartbeats, n_before + 3);
}

#define BOARD_TEST(name) cmocka_unit_test_setup_teardown(name, start, stop)

int main(void) {
    log_setup("test", LOG_LEVEL_ERROR);
    worker_config config = rig_config(FIXTURES "/tiny-llama");
    config.n_threads = 1;
    rig_start(&the_rig, config);
    for (int i = 0; i < N_ROUTERS; i++) {
        job_init_random(&jobs[i], i, 9, N_OUTPUT);
        job_init_random(&alone[i], i, 9, N_OUTPUT);
        rig_run(&the_rig, &alone[i], 1);
    }
    const struct CMUnitTest tests[] = {
        BOARD_TEST(each_router_gets_its_own_outputs_and_the_whole_load),
        BOARD_TEST(a_cancel_reaches_only_the_senders_request),
        BOARD_TEST(a_paused_request_is_no_work),
        BOARD_TEST(losing_a_router_drops_only_its_requests),
        BOARD_TEST(a_worker_that_returns_late_starts_afresh_with_that_router),
        BOARD_TEST(one_refusal_leaves_the_other_router_served),
        BOARD_TEST(a_drain_is_told_to_all_and_any_router_can_end_it),
        BOARD_TEST(a_stop_waits_for_its_requests_and_cannot_be_resumed),
        BOARD_TEST(a_claim_has_one_holder_and_lapses_only_when_no_renewal_can_be_waiting),
        BOARD_TEST(heartbeats_go_on_while_a_backlog_of_messages_is_read),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    for (int i = 0; i < N_ROUTERS; i++) job_free(&jobs[i]), job_free(&alone[i]);
    rig_stop(&the_rig);
    return failures;
}
