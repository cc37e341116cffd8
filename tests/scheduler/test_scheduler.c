/* The scheduler's policies, one situation each. */
#include "common/util.h"
#include "tests/scheduler/simulator.h"
#include "tests/test.h"

static const sched_config hybrid = {.n_pages = 2000,
                                    .page_tokens = 32,
                                    .state_pages = 20,
                                    .max_seqs = 8,
                                    .max_rows = 256,
                                    .max_chunk = 256,
                                    .horizon = 64,
                                    .prefix_caching = true};

static simulator sim;
static VEC(sim_request *) made;

/* n_shared tokens of text number `text`, then n_own that no other request has. */
static sim_request *prompt(uint64_t text, uint32_t n_shared, uint32_t n_own) {
    sim_request *r = sim_request_new();
    vec_push(&made, r);
    sim_append_random(r, text, n_shared);
    for (uint32_t i = 0; i < n_own; i++) sim_append(r, &(uint32_t){SIM_VOCAB + (uint32_t)made.n}, 1);
    return r;
}

static sim_request *marked(sim_request *r, uint32_t position) {
    r->request.marks[r->request.n_marks++] = position;
    return r;
}

static sim_request *add(sim_request *r, uint32_t max_tokens) {
    sim_add(&sim, r, max_tokens);
    return r;
}

static sim_request *run(sim_request *r, uint32_t max_tokens) {
    add(r, max_tokens);
    sim_drain(&sim);
    return r;
}

static void start_with_pages(uint32_t n_pages) {
    sched_config config = hybrid;
    config.n_pages = n_pages;
    sim_start(&sim, config);
}

static int finish(void **state __attribute__((unused))) {
    sim_drain(&sim);
    sim_stop(&sim);
    while (made.n) sim_request_free(made.at[--made.n]);
    return 0;
}

TEST(the_longest_request_runs_once_cold_and_cached) {
    start_with_pages(60);
    uint32_t longest = (uint32_t)sched_longest_request(&sim.config);
    assert_int_equal(sched_pages_needed(&sim.config, longest), 60);
    assert_int_equal(run(prompt(1, longest - 200, 0), 200)->n_rows, longest - 1);
    sim_request *again = run(prompt(1, longest - 200, 199), 1);
    assert_int_equal(again->finish, SCHED_LENGTH);
    assert_int_equal(again->n_starts, 1);
}

TEST(small_requests_do_not_starve_a_large_one) {
    start_with_pages(100);
    add(prompt(1, 10, 0), 30);
    sim_request *large = add(prompt(2, 1800, 0), 1);
    for (int i = 0; !large->finish; i++) {
        assert_true(i < 60);
        add(prompt(3, 0, 10), 30);
        sim_step(&sim);
    }
}

TEST(a_long_prefill_holds_up_neither_streams_nor_short_prompts) {
    sim_start(&sim, hybrid);
    sim_request *stream = add(prompt(1, 5, 0), 50), *long_one = add(prompt(2, 20000, 0), 1);
    for (int i = 0; i < 5; i++) sim_step(&sim);
    sim_request *brief = add(prompt(3, 100, 0), 1);
    sim_step(&sim);
    assert_int_equal(brief->finish, SCHED_LENGTH);
    assert_int_equal(stream->request.tokens.n, 5 + 6);
    assert_true(long_one->n_rows > 5 * 250);
}

TEST(only_the_youngest_past_its_horizon_is_parked) {
    start_with_pages(2 * 20 + 24);
    sim_request *older = add(prompt(1, 10, 0), 400), *younger = add(prompt(2, 10, 0), 400);
    sim_drain(&sim);
    assert_int_equal(older->n_starts, 1);
    assert_int_equal(younger->n_starts, 2);
    assert_int_equal(younger->finish, SCHED_LENGTH);
}

TEST(a_paused_request_holds_nothing_and_computes_nothing_twice) {
    sim_start(&sim, hybrid);
    sim_request *r = add(prompt(1, 100, 0), 60);
    for (int i = 0; i < 30; i++) sim_step(&sim);
    sched_pause(sim.sched, &r->request, true);
    assert_false(sim_step(&sim));
    assert_int_equal(sched_statistics(sim.sched).pages.n_held, 0);
    sched_pause(sim.sched, &r->request, false);
    sim_drain(&sim);
    assert_int_equal(r->n_rows, 159);
}

TEST(snapshots_lie_at_marks_and_at_the_end_of_the_reply) {
    sim_start(&sim, hybrid);
    sim_request *first = run(marked(marked(prompt(1, 700, 5), 333), 700), 40);
    assert_int_equal(run(prompt(1, 333, 50), 1)->n_cached, 333);
    assert_int_equal(run(prompt(1, 700, 50), 1)->n_cached, 700);
    sim_request *tool_loop = prompt(0, 0, 0);
    sim_append(tool_loop, first->request.tokens.at, 745);
    sim_append_random(tool_loop, 9, 20);
    assert_int_equal(run(tool_loop, 1)->n_cached, 744);
}

TEST(a_branch_point_is_counted_once_and_then_has_a_snapshot) {
    sim_start(&sim, hybrid);
    run(prompt(1, 1500, 700), 1);
    assert_int_equal(run(prompt(1, 1500, 700), 1)->n_cached, 0);
    assert_int_equal(run(prompt(1, 1500, 700), 1)->n_cached, 1500);
    assert_int_equal(sched_statistics(sim.sched).n_without_snapshot, 1500);
}

TEST(a_long_prompt_has_sparse_snapshots) {
    sim_start(&sim, hybrid);
    run(prompt(1, 9000, 0), 1);
    assert_int_equal(run(prompt(1, 7000, 10), 1)->n_cached, 6144);
}

TEST(requests_that_arrive_together_compute_their_prefix_once) {
    sim_start(&sim, hybrid);
    for (int i = 0; i < 8; i++) add(prompt(1, 1001, 20), 1);
    sim_drain(&sim);
    assert_int_equal(sched_statistics(sim.sched).n_rows, 1001 + 8 * 20);
}

TEST(a_follower_goes_on_when_its_leader_is_cancelled) {
    sim_start(&sim, hybrid);
    sim_request *leader = add(prompt(1, 5000, 0), 1), *follower = add(prompt(1, 5000, 0), 1);
    sim_step(&sim);
    sched_remove(sim.sched, &leader->request);
    sim_drain(&sim);
    assert_int_equal(follower->n_cached, 256);
}

TEST(partitions_share_nothing) {
    sim_start(&sim, hybrid);
    run(prompt(1, 300, 0), 1);
    sim_request *other = prompt(1, 300, 0);
    other->request.tenant[1] = 1;
    assert_int_equal(run(other, 1)->n_cached, 0);
    assert_int_equal(run(prompt(1, 300, 0), 1)->n_cached, 299);
}

TEST(logits_that_are_not_finite_evict_what_the_request_used_and_no_more) {
    sim_start(&sim, hybrid);
    run(prompt(1, 300, 0), 1);
    run(prompt(2, 300, 0), 1);
    sim_request *bad = prompt(1, 300, 10);
    bad->poisoned = true;
    assert_int_equal(run(bad, 5)->finish, SCHED_FAILED);
    assert_int_equal(bad->n_cached, 299);
    assert_int_equal(run(prompt(1, 300, 10), 1)->n_cached, 0);
    assert_int_equal(run(prompt(2, 300, 10), 1)->n_cached, 299);
}

TEST(a_long_prefix_outlives_newer_short_ones_but_not_for_ever) {
    start_with_pages(300);
    run(prompt(1, 1900, 0), 1);
    for (int i = 0; i < 16; i++) run(prompt(0, 0, 20), 1);
    assert_int_equal(run(prompt(1, 1900, 0), 1)->n_cached, 1899);
    for (int i = 0; i < 60; i++) run(prompt(0, 0, 20), 1);
    assert_int_equal(run(prompt(1, 1900, 0), 1)->n_cached, 0);
}

TEST(a_model_with_no_state_resumes_at_any_token) {
    sched_config dense = hybrid;
    dense.state_pages = 0;
    sim_start(&sim, dense);
    run(prompt(1, 100, 0), 1);
    for (uint32_t n = 100; n; n--) assert_int_equal(run(prompt(1, n, 3), 1)->n_cached, n);
}

#define CASE(name) cmocka_unit_test_teardown(name, finish)

int main(void) {
    const struct CMUnitTest tests[] = {
        CASE(the_longest_request_runs_once_cold_and_cached),
        CASE(small_requests_do_not_starve_a_large_one),
        CASE(a_long_prefill_holds_up_neither_streams_nor_short_prompts),
        CASE(only_the_youngest_past_its_horizon_is_parked),
        CASE(a_paused_request_holds_nothing_and_computes_nothing_twice),
        CASE(snapshots_lie_at_marks_and_at_the_end_of_the_reply),
        CASE(a_branch_point_is_counted_once_and_then_has_a_snapshot),
        CASE(a_long_prompt_has_sparse_snapshots),
        CASE(requests_that_arrive_together_compute_their_prefix_once),
        CASE(a_follower_goes_on_when_its_leader_is_cancelled),
        CASE(partitions_share_nothing),
        CASE(logits_that_are_not_finite_evict_what_the_request_used_and_no_more),
        CASE(a_long_prefix_outlives_newer_short_ones_but_not_for_ever),
        CASE(a_model_with_no_state_resumes_at_any_token),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
