/* A short run of what bench_fleet measures. Time is simulated, so the figures are the same on any machine. */
#include "common/log.h"
#include "tests/fleet/agents.h"
#include "tests/test.h"

TEST(first_tokens_come_twice_as_soon_as_with_round_robin) {
    agents_run run = {.seed = 100, .n_agents = 1024, .warm_seconds = 12, .seconds = 5};
    agents_result ours = agents_simulate(&run);
    run.policy = POLICY_ROUND_ROBIN;
    agents_result theirs = agents_simulate(&run);
    print_message("median %.0f against %.0f ms, p99 %.0f against %.0f ms\n", ours.median_ms, theirs.median_ms,
                  ours.p99_ms, theirs.p99_ms);
    assert_true(2 * ours.median_ms < theirs.median_ms);
    assert_true(ours.p99_ms < theirs.p99_ms); /* So early, both still spend their worst waits on filling caches. */
    assert_true(ours.longest_ms < theirs.longest_ms);
    assert_true(ours.n_turns > theirs.n_turns);
}

int main(void) {
    log_setup("test", LOG_LEVEL_ERROR);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(first_tokens_come_twice_as_soon_as_with_round_robin),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
