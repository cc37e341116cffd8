#include "tests/test.h"

#include "admin/routerctl/bench/statistics.h"
#include "common/util.h"

#include <math.h>

static double uniform(uint64_t *random) { return (double)((rng_next(random) >> 11) + 1) * 0x1p-53; }

static double normal(uint64_t *random) { return sqrt(-2 * log(uniform(random))) * cos(2 * M_PI * uniform(random)); }

/* The machine's speed wanders by far more than either server's own noise, and pairing must cancel that. */
TEST(the_interval_covers_the_true_ratio_95_times_in_100) {
    enum { N_CAMPAIGNS = 20000, MOST_REPEATS = 30 };
    static const size_t repeats[] = {2, 3, 4, 5, 6, 7, 8, 9, 10, 11, MOST_REPEATS};
    uint64_t random = 1;
    for (size_t r = 0; r < COUNT_OF(repeats); r++) {
        int n_covered = 0;
        for (int campaign = 0; campaign < N_CAMPAIGNS; campaign++) {
            double a[MOST_REPEATS], b[MOST_REPEATS];
            for (size_t i = 0; i < repeats[r]; i++) {
                double machine = 1 + uniform(&random);
                a[i] = 200 * machine * (1 + 0.02 * normal(&random));
                b[i] = 100 * machine * (1 + 0.01 * normal(&random));
            }
            interval found = statistics_ratio(a, b, repeats[r]);
            n_covered += found.low <= 2 && 2 <= found.high;
        }
        assert_in_range(n_covered, 0.945 * N_CAMPAIGNS, 0.955 * N_CAMPAIGNS);
    }
}

TEST(swapping_the_servers_inverts_the_ratio) {
    const double a[] = {8, 16, 32}, b[] = {8, 8, 8}; /* Logarithms of 0, 1 and 2 in base 2: mean 1, deviation 1. */
    interval forward = statistics_ratio(a, b, 3), backward = statistics_ratio(b, a, 3);
    assert_float_equal(forward.ratio, 2, 1e-6);
    assert_float_equal(forward.high, exp2(1 + 4.303 / sqrt(3)), 1e-4);
    assert_float_equal(forward.low * backward.high, 1, 1e-6);
}

TEST(quantiles_and_spread) {
    double values[] = {104, 96, 101, 99};
    assert_float_equal(statistics_spread(values, 4), 0.08, 1e-6);
    statistics_sort(values, 4);
    assert_float_equal(statistics_quantile(values, 4, 0.5), 100, 1e-6);
    assert_float_equal(statistics_quantile(values, 4, 0.99), 103.91, 1e-4);
    assert_float_equal(statistics_quantile(values, 4, 1), 104, 0);
    assert_true(isnan(statistics_quantile(values, 0, 0.5)) && isnan(statistics_spread(values, 1)));
    assert_true(isnan(statistics_spread((double[]){1, NAN, 1}, 3)));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_interval_covers_the_true_ratio_95_times_in_100),
        cmocka_unit_test(swapping_the_servers_inverts_the_ratio),
        cmocka_unit_test(quantiles_and_spread),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
