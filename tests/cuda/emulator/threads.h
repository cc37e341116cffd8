/* Runs a kernel on the host: one block at a time, in shuffled order, with a fibre for each thread.
 *
 * A thread runs until it meets a barrier or a warp collective. One warp runs as far as it can before another, chosen
 * at random, gets a turn, and its lanes take their turns in random order: code that lacks a barrier reads stale or
 * poisoned memory. A kernel that breaks a rule ends the process with a message, as under a sanitizer. */
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

struct uint3 {
    unsigned x, y, z;
};

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace emu {

constexpr int POISON = 0xff; /* In every byte of fresh memory: NaN as FP32 or BF16, and -1 as an integer. */

/* As a default argument, the place of the call. */
struct site {
    const char *file;
    int line;
    site(const char *file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
};

/* ---- For kernels, and for the stand-ins of instructions ---- */

extern void *shared;        /* The running block's shared memory. */
extern size_t shared_bytes; /* Its size. */
extern int thread;          /* The running thread's number in its block, below 1024; its lane is thread % 32. */

/* Waits for all 32 lanes, which must name the same function and place. Then `combine` runs once, with each lane's
 * `mine`, and may read and write them all; then the lanes go on. */
void warp_collective(void (*combine)(void *const lanes[32]), void *mine, site where = {});

/* Waits for the whole block at one place. Returns how many threads passed a vote that is not zero. */
int barrier(int vote, site where = {});

/* If set, runs as each thread ends. */
extern void (*on_thread_exit)();

[[noreturn]] void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* ---- For the runtime ---- */

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()> &body);

} // namespace emu
