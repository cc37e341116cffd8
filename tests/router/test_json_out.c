#include "common/util.h"
#include "router/api/json_out.h"
#include "tests/test.h"

#include <math.h>
#include <stdio.h>

static void expect_as_printf(float x) {
    char want[64];
    snprintf(want, sizeof want, x == truncf(x) ? "%.1f" : "%.9g", x);
    buf got = {0};
    json_out_float(&got, x);
    assert_string_equal(got.data, want);
    buf_free(&got);
}

TEST(floats_have_the_digits_that_printf_gives) {
    for (int power = -6; power < 9; power++) {
        float x = powf(10, (float)power);
        expect_as_printf(-x);
        expect_as_printf(nextafterf(x, 0));
        expect_as_printf(nextafterf(x, INFINITY));
    }
    uint64_t rng = 1;
    for (int i = 0; i < 100000; i++) {
        uint32_t mantissa = rng_below(&rng, 1u << (1 + i % 24));
        expect_as_printf(-ldexpf((float)mantissa, -(int)rng_below(&rng, 40)));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(floats_have_the_digits_that_printf_gives)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
