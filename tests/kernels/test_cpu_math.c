/* The portable vector layer against the C library and the scalar conversions. */
#define LANES 4
#include "kernels/cpu/isa/vec.h"
#include "tests/test.h"

static float exp_of(float x) { return vec_exp(vec_splat(x))[1]; }

TEST(exp_is_within_two_units_in_the_last_place) {
    for (int i = -870000; i <= 880000; i++) {
        float x = (float)i * 1e-4f;
        double want = exp((double)x);
        if (fabs(exp_of(x) - want) > ldexp(2, ilogb(want) - 23)) fail_msg("exp(%.9g) is %.9g", x, exp_of(x));
    }
}

TEST(exp_has_exact_ends) {
    assert_true(exp_of(0) == 1);
    assert_true(exp_of(-87.7f) == 0);
    assert_true(exp_of(-INFINITY) == 0);
    assert_true(isnan(exp_of(NAN)));
    assert_true(fabsf(vec_silu(vec_splat(-1e4f))[0]) < 1e-30f);
    assert_true(vec_silu(vec_splat(1e4f))[0] == 1e4f);
}

TEST(every_f16_widens_as_the_scalar_does) {
    for (int h = 0; h < 0x10000; h++) {
        float got = vec_load_f16((uint16_t[LANES]){0, 0, h})[2], want = f16_to_f32(h);
        assert_true(isnan(want) ? isnan(got) : f32_to_bits(got) == f32_to_bits(want));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(exp_is_within_two_units_in_the_last_place),
                                       cmocka_unit_test(exp_has_exact_ends),
                                       cmocka_unit_test(every_f16_widens_as_the_scalar_does)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
