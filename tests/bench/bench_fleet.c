/* Placement against two simpler policies, in simulated time: bench_fleet [SEEDS [SECONDS [AGENTS...]]].
 * tests/fleet/agents.h describes the traffic. Each figure is the mean over the seeds, but for the longest wait. */
#include "common/log.h"
#include "common/util.h"
#include "tests/fleet/agents.h"

#include <stdio.h>
#include <stdlib.h>

static void print_row(agents_run run, int n_seeds) {
    static const char *const names[] = {"ballast", "round robin", "sticky"};
    agents_result sum = {0};
    for (run.seed = 1; run.seed <= (uint64_t)n_seeds; run.seed++) {
        agents_result one = agents_simulate(&run);
        sum.n_turns += one.n_turns;
        sum.median_ms += one.median_ms;
        sum.p99_ms += one.p99_ms;
        sum.longest_ms = MAX(sum.longest_ms, one.longest_ms);
        sum.hit_rate += one.hit_rate;
        sum.busy += one.busy;
    }
    printf("%6u  %-11s %9.0f %9.0f %10.0f %8.1f %6.1f%% %5.0f%%\n", run.n_agents, names[run.policy],
           sum.median_ms / n_seeds, sum.p99_ms / n_seeds, sum.longest_ms, (double)sum.n_turns / n_seeds / run.seconds,
           100 * sum.hit_rate / n_seeds, 100 * sum.busy / n_seeds);
    fflush(stdout);
}

static int number(int argc, char **argv, int i, int otherwise) {
    long value = i < argc ? strtol(argv[i], NULL, 10) : otherwise;
    if (value > 0 && value <= 100000) return (int)value;
    fputs("usage: bench_fleet [SEEDS [SECONDS [AGENTS...]]]\n", stderr);
    exit(2);
}

int main(int argc, char **argv) {
    static const int loads[] = {64, 256, 1024, 2048};
    log_setup("bench", LOG_LEVEL_ERROR);
    int n_seeds = number(argc, argv, 1, 3), seconds = number(argc, argv, 2, 120);
    puts("agents  policy      median ms    p99 ms longest ms  turns/s  cached   busy");
    for (int i = 0; i < (argc > 3 ? argc - 3 : (int)COUNT_OF(loads)); i++) {
        agents_run run = {.warm_seconds = seconds, .seconds = seconds};
        run.n_agents = number(argc, argv, 3 + i, loads[i % COUNT_OF(loads)]);
        for (run.policy = POLICY_FLEET; run.policy <= POLICY_STICKY; run.policy++) print_row(run, n_seeds);
    }
    return 0;
}
