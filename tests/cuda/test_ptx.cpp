/* The emulated PTX primitives. Their fragment layouts are stated here in another form than the emulator's: as the
 * shapes and strides that CUTLASS gives for SM80_16x8x16_F32BF16BF16F32_TN, SM75_U32x4_LDSM_N and SM75_U16x8_LDSM_T. */
#include "kernels/cuda/ptx.cuh"

#include <initializer_list>

extern "C" {
#include "tests/test.h"
}

namespace {

struct digit {
    int size, stride;
};

/* Splits an index into digits, the fastest first, and weighs each by its stride. */
int offset(std::initializer_list<digit> digits, int index) {
    int sum = 0;
    for (digit d : digits) {
        sum += index % d.size * d.stride;
        index /= d.size;
    }
    return sum;
}

/* From a lane and one of its values to m + 16 k, n + 8 k and m + 16 n. */
int a_offset(int lane, int i) { return offset({{4, 32}, {8, 1}}, lane) + offset({{2, 16}, {2, 8}, {2, 128}}, i); }
int b_offset(int lane, int i) { return offset({{4, 16}, {8, 1}}, lane) + offset({{2, 8}, {2, 64}}, i); }
int c_offset(int lane, int i) { return offset({{4, 32}, {8, 1}}, lane) + offset({{2, 16}, {2, 8}}, i); }

/* From a lane and one of its bits to 128 * the lane that pointed at it + its place in that row. */
int plain_bit(int lane, int bit) { return 32 * lane + offset({{32, 1}, {4, 1024}}, bit); }
int transposed_bit(int lane, int bit) {
    return offset({{4, 256}, {8, 16}}, lane) + offset({{16, 1}, {2, 128}, {4, 1024}}, bit);
}

TEST(mma_layout) {
    float a[16 * 16], b[8 * 16], c[16 * 8], got[16 * 8];
    uint64_t rng = 1;
    for (float &x : a) x = (float)rng_below(&rng, 200) - 100; /* Whole numbers, so that any order gives one sum. */
    for (float &x : b) x = (float)rng_below(&rng, 200) - 100;
    for (float &x : c) x = (float)rng_below(&rng, 200) - 100;
    emu::run_grid(1, WARP, 0, [&] {
        int lane = threadIdx.x;
        auto a_word = [&](int i) { return bf16_pack(a[a_offset(lane, 2 * i)], a[a_offset(lane, 2 * i + 1)]); };
        auto b_word = [&](int i) { return bf16_pack(b[b_offset(lane, 2 * i)], b[b_offset(lane, 2 * i + 1)]); };
        float mine[4];
        for (int i = 0; i < 4; i++) mine[i] = c[c_offset(lane, i)];
        ptx_mma(mine, make_uint4(a_word(0), a_word(1), a_word(2), a_word(3)), b_word(0), b_word(1));
        for (int i = 0; i < 4; i++) got[c_offset(lane, i)] = mine[i];
    });
    for (int m = 0; m < 16; m++)
        for (int n = 0; n < 8; n++)
            for (int k = 0; k < 16; k++) c[m + 16 * n] += a[m + 16 * k] * b[n + 8 * k];
    assert_memory_equal(got, c, sizeof c);
}

TEST(ldmatrix_layouts) {
    uint16_t rows[WARP][8], plain[WARP][8], transposed[WARP][8];
    for (int i = 0; i < WARP * 8; i++)
        rows[i / 8][i % 8] = 16 * i; /* Each element holds the number of its first bit. */
    emu::run_grid(1, WARP, sizeof rows, [&] {
        uint4 *row = shared_memory<uint4>() + (threadIdx.x * 5 + 3) % WARP;
        memcpy(row, rows[threadIdx.x], sizeof *row);
        __syncwarp();
        uint4 loads[] = {ptx_ldmatrix(row), ptx_ldmatrix_trans(row)};
        memcpy(plain[threadIdx.x], &loads[0], sizeof(uint4));
        memcpy(transposed[threadIdx.x], &loads[1], sizeof(uint4));
    });
    for (int lane = 0; lane < WARP; lane++) {
        for (int i = 0; i < 8; i++) {
            assert_int_equal(plain[lane][i], plain_bit(lane, 16 * i));
            assert_int_equal(transposed[lane][i], transposed_bit(lane, 16 * i));
        }
    }
}

TEST(copies_land_at_their_wait) {
    constexpr uint32_t ABSENT = 0x01010101u * emu::POISON;
    const uint4 from = make_uint4(1, 2, 3, 4);
    uint32_t seen[4][3];
    emu::run_grid(1, 1, 3 * sizeof from, [&] {
        uint4 *to = shared_memory<uint4>();
        auto look = [&](int time) {
            for (int i = 0; i < 3; i++) seen[time][i] = to[i].w;
        };
        memset(to, 7, 3 * sizeof from);
        ptx_cp_async(to, &from);
        ptx_cp_async_commit();
        ptx_cp_async(to + 1, &from, false);
        ptx_cp_async_commit();
        ptx_cp_async(to + 2, &from);
        look(0);
        ptx_cp_async_wait<1>();
        look(1);
        ptx_cp_async_wait<0>();
        look(2);
        ptx_cp_async_commit();
        ptx_cp_async_wait<0>();
        look(3);
    });
    const uint32_t expected[4][3] = {{ABSENT, ABSENT, ABSENT}, {4, ABSENT, ABSENT}, {4, 0, ABSENT}, {4, 0, 4}};
    assert_memory_equal(seen, expected, sizeof seen);
}

} // namespace

int main() {
    const CMUnitTest tests[] = {cmocka_unit_test(mma_layout), cmocka_unit_test(ldmatrix_layouts),
                                cmocka_unit_test(copies_land_at_their_wait)};
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
