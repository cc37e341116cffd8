#include "common/half.h"
#include "common/layout.h"
#include "tests/test.h"

TEST(known_values_convert) {
    assert_int_equal(f16_from_f32(1), 0x3c00);
    assert_int_equal(f16_from_f32(-2), 0xc000);
    assert_int_equal(f16_from_f32(0x1p-24f), 1);
    assert_int_equal(f16_from_f32(F16_MAX), 0x7bff);
    assert_int_equal(bf16_from_f32(1), 0x3f80);
    assert_true(f16_to_f32(0xfc00) == -INFINITY);
}

TEST(f16_saturates_and_nan_stays_nan) {
    assert_int_equal(f16_from_f32(65520), 0x7bff);
    assert_int_equal(f16_from_f32(-INFINITY), 0xfbff);
    assert_true(isnan(f16_to_f32(f16_from_f32(NAN))));
    assert_true(isnan(bf16_to_f32(bf16_from_f32(f32_from_bits(0x7fffffff)))));
    assert_true(isnan(bf16_to_f32(bf16_from_f32(f32_from_bits(0x7f800001)))));
}

static void assert_nearest_even(float (*widen)(uint16_t), uint16_t (*narrow)(float), int largest) {
    for (int h = 0; h < largest; h++) {
        float middle = (float)(((double)widen(h) + widen(h + 1)) / 2);
        assert_int_equal(narrow(widen(h)), h);
        assert_int_equal(narrow(nextafterf(middle, 0)), h);
        assert_int_equal(narrow(middle), h + h % 2);
        assert_int_equal(narrow(-nextafterf(middle, INFINITY)), 0x8000 | (h + 1));
    }
}

TEST(every_midpoint_rounds_to_even) {
    assert_nearest_even(f16_to_f32, f16_from_f32, 0x7bff);
    assert_nearest_even(bf16_to_f32, bf16_from_f32, 0x7f7f);
}

static float widen_e4m3(uint16_t code) { return layout_e4m3((uint8_t)code); }
static uint16_t narrow_e4m3(float x) { return (e4m3_from_f32(x) & 0x80) << 8 | (e4m3_from_f32(x) & 0x7f); }

TEST(e4m3_rounds_to_even_and_saturates) {
    assert_nearest_even(widen_e4m3, narrow_e4m3, 0x7e);
    assert_int_equal(e4m3_from_f32(1), 0x38);
    assert_int_equal(e4m3_from_f32(470), 0x7e);
    assert_int_equal(e4m3_from_f32(-INFINITY), 0xfe);
    assert_int_equal(e4m3_from_f32(NAN), 0x7f);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(known_values_convert), cmocka_unit_test(f16_saturates_and_nan_stays_nan),
        cmocka_unit_test(e4m3_rounds_to_even_and_saturates), cmocka_unit_test(every_midpoint_rounds_to_even)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
