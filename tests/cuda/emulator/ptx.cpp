#include "tests/cuda/emulator/ptx.h"

#include "common/util.h"

#include <vector>

namespace {

void check_shared(const void *piece, const char *instruction) {
    uintptr_t offset = (uintptr_t)piece - (uintptr_t)emu::shared;
    if (offset % 16 || offset >= emu::shared_bytes || emu::shared_bytes - offset < 16)
        emu::fail("%s needs 16 aligned bytes of shared memory", instruction);
}

/* ---- mma ---- */

struct mma_operands {
    float *c;
    uint32_t a[4], b[2];
};

__attribute__((always_inline)) inline float half_of(uint32_t word, int half) {
    return __builtin_bit_cast(float, word >> 16 * half << 16);
}

/* It touches only registers, so the sanitizers would only slow it down. */
__attribute__((no_sanitize("address", "undefined"))) void multiply(void *const lanes[32]) {
    typedef float row __attribute__((vector_size(32)));
    float a[16][16];
    row b[16], product[16] = {};
    for (int lane = 0; lane < 32; lane++) {
        const mma_operands *in = static_cast<mma_operands *>(lanes[lane]);
        for (int half = 0, g = lane / 4; half < 2; half++) {
            int k = lane % 4 * 2 + half;
            for (int i = 0; i < 4; i++) a[g + i % 2 * 8][k + i / 2 * 8] = half_of(in->a[i], half);
            for (int i = 0; i < 2; i++) b[k + i * 8][g] = half_of(in->b[i], half);
        }
    }
    for (int k = 0; k < 16; k++)
        for (int m = 0; m < 16; m++) product[m] += a[m][k] * b[k];
    for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < 4; i++)
            static_cast<mma_operands *>(lanes[lane])->c[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
}

/* ---- ldmatrix ---- */

struct matrix_load {
    const void *row;
    uint32_t words[4];
};

template <bool Transposed> void load_matrices(void *const lanes[32]) {
    for (int i = 0; i < 4; i++) {
        uint16_t matrix[8][8];
        unsigned banks = 0;
        for (int r = 0; r < 8; r++) {
            const void *row = static_cast<matrix_load *>(lanes[8 * i + r])->row;
            memcpy(matrix[r], row, sizeof matrix[r]);
            banks |= 1u << (uintptr_t)row / 16 % 8;
        }
        if (banks != 0xff) emu::fail("ldmatrix meets a bank conflict");
        for (int lane = 0; lane < 32; lane++) {
            int g = lane / 4, k = lane % 4 * 2;
            uint32_t low = Transposed ? matrix[k][g] : matrix[g][k];
            uint32_t high = Transposed ? matrix[k + 1][g] : matrix[g][k + 1];
            static_cast<matrix_load *>(lanes[lane])->words[i] = low | high << 16;
        }
    }
}

template <bool Transposed> uint4 ldmatrix(const uint4 *row, emu::site where) {
    check_shared(row, "ldmatrix");
    matrix_load mine = {row, {}};
    emu::warp_collective(load_matrices<Transposed>, &mine, where);
    return {mine.words[0], mine.words[1], mine.words[2], mine.words[3]};
}

/* ---- cp.async ---- */

struct async_copy {
    void *to;
    const void *from; /* NULL for zeros. */
    size_t group;
};

struct copy_queue {
    std::vector<async_copy> copies;
    size_t n_groups;
} queues[1024];

void check_copies_landed() {
    if (!queues[emu::thread].copies.empty()) emu::fail("a thread ends without waiting for its cp.async");
}

} // namespace

void ptx_mma(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1, emu::site where) {
    mma_operands mine = {c, {a.x, a.y, a.z, a.w}, {b0, b1}};
    emu::warp_collective(multiply, &mine, where);
}

uint4 ptx_ldmatrix(const uint4 *row, emu::site where) { return ldmatrix<false>(row, where); }
uint4 ptx_ldmatrix_trans(const uint4 *row, emu::site where) { return ldmatrix<true>(row, where); }

void ptx_cp_async(void *to, const void *from, bool read) {
    check_shared(to, "cp.async");
    if ((uintptr_t)from % 16) emu::fail("cp.async needs an aligned source");
    memset(to, emu::POISON, 16);
    copy_queue &queue = queues[emu::thread];
    queue.copies.push_back({to, read ? from : nullptr, queue.n_groups});
    emu::on_thread_exit = check_copies_landed;
}

uint64_t ptx_clock_ns() { return clock_ns(); }

void ptx_cp_async_commit() { queues[emu::thread].n_groups++; }

void emu::land_copies(size_t n_pending_groups) {
    static const uint4 zeros = {};
    copy_queue &queue = queues[emu::thread];
    auto copy = queue.copies.begin();
    for (; copy != queue.copies.end() && copy->group + n_pending_groups < queue.n_groups; ++copy)
        memcpy(copy->to, copy->from ? copy->from : &zeros, 16);
    queue.copies.erase(queue.copies.begin(), copy);
}
