#include "tests/cuda/emulator/threads.h"

#include "common/util.h"
#include "tests/cuda/emulator/memory.h"

#include <sanitizer/common_interface_defs.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <numeric>
#include <vector>

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace emu {

void *shared;
size_t shared_bytes;
int thread;
void (*on_thread_exit)();

namespace {

constexpr int MAX_THREADS = 1024, HOST = MAX_THREADS;
constexpr size_t STACK_BYTES = 256 * KIB, GUARD_BYTES = 64 * KIB;

/* A fibre lives as long as the process, and runs the thread of its number in every block. */
struct fibre {
    void *resume[5];
    const void *stack;
    size_t stack_bytes;
    void *asan_frames;
    uint3 index;
};

/* The threads that wait at a barrier, or the lanes that wait in a collective. */
struct meeting {
    int n_waiting;
    site where;
};

struct warp {
    uint32_t ready; /* A bit for each lane that can run. */
    meeting collective;
    void (*combine)(void *const[32]);
    void *lanes[32];
};

struct {
    const std::function<void()> *body;
    int n_threads, n_ended;
    uint32_t ready; /* A bit for each warp that may have a ready lane. */
    meeting barrier;
    int votes, result;
} block;

fibre fibres[MAX_THREADS + 1];
warp warps[MAX_THREADS / 32];
int n_fibres;
uint64_t rng;

/* ---- Switching ---- */

void begin_switch([[maybe_unused]] fibre &from, [[maybe_unused]] const fibre &to) {
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_start_switch_fiber(&from.asan_frames, to.stack, to.stack_bytes);
#endif
}

void end_switch([[maybe_unused]] fibre &now, [[maybe_unused]] fibre *left) {
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_finish_switch_fiber(now.asan_frames, left ? &left->stack : nullptr,
                                    left ? &left->stack_bytes : nullptr);
#endif
}

/* swap_stacks suspends one fibre and resumes another. enter_stack does so for a new one, which starts at `main`. */
#ifdef __x86_64__

/* Calls and returns stay paired, so the processor predicts every return after a switch between lanes in step. */
__attribute__((naked, noipa)) void swap_stacks(void **, void **) {
    asm("push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15\n"
        "mov %rsp, (%rdi); mov (%rsi), %rsp\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret");
}

void enter_stack(void **from, char *stack, size_t n_bytes, void (*main)()) {
    void **frame = reinterpret_cast<void **>(stack + n_bytes) - 8; /* Six registers, main, and a caller of 0. */
    frame[6] = reinterpret_cast<void *>(main);
    swap_stacks(from, reinterpret_cast<void **>(&frame));
}

#else

/* The compiler's own setjmp saves three words, and no sanitizer intercepts it. */
__attribute__((noinline)) void jump(void **to) { __builtin_longjmp(to, 1); }

__attribute__((noinline)) void swap_stacks(void **from, void **to) {
    if (!__builtin_setjmp(from)) jump(to);
}

__attribute__((noinline)) void enter_stack(void **from, char *stack, size_t n_bytes, void (*main)()) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stack, 0, n_bytes};
    makecontext(&context, main, 0);
    if (!__builtin_setjmp(from)) setcontext(&context);
}

#endif

inline void switch_to(int next) {
    fibre &from = fibres[thread], &to = fibres[next];
    thread = next;
    threadIdx = to.index;
    if (&from == &to) return;
    begin_switch(from, to);
    swap_stacks(from.resume, to.resume);
    end_switch(from, nullptr);
}

/* ---- Scheduling ---- */

int random_bit(uint32_t bits) {
    rng = rng * 6364136223846793005u + 1; /* Its top bits are random enough, and come soon. */
    int turn = rng >> 59;
    return (__builtin_ctz(bits >> turn | bits << (-turn & 31)) + turn) % 32;
}

uint32_t low_bits(int n) { return n >= 32 ? ~0u : (1u << n) - 1; }

void ready_all() {
    int n_warps = DIV_UP(block.n_threads, 32);
    for (int w = 0; w < n_warps; w++) warps[w].ready = low_bits(block.n_threads - 32 * w);
    block.ready = low_bits(n_warps);
}

[[noreturn]] void report_deadlock() {
    for (const warp &w : warps)
        if (const meeting &m = w.collective; m.n_waiting)
            fail("%s:%d: deadlock: only %d lanes reach this warp collective", m.where.file, m.where.line, m.n_waiting);
    const meeting &m = block.barrier;
    fail("%s:%d: deadlock: only %d of %d threads reach this barrier", m.where.file, m.where.line, m.n_waiting,
         block.n_threads);
}

/* Runs a ready thread: of warp `w` if it has one, else of any. */
inline void run_next(int w) {
    while (w < 0 || !warps[w].ready) {
        if (w >= 0) block.ready &= ~(1u << w);
        if (!block.ready) {
            if (block.n_ended < block.n_threads) report_deadlock();
            return switch_to(HOST);
        }
        w = random_bit(block.ready);
    }
    int lane = random_bit(warps[w].ready);
    warps[w].ready &= ~(1u << lane);
    switch_to(32 * w + lane);
}

/* Returns true to the last of n to arrive. */
inline bool arrive(meeting &m, int n, site where) {
    if (m.n_waiting == 0) m.where = where;
    if (m.where.line != where.line || (m.where.file != where.file && strcmp(m.where.file, where.file)))
        fail("%s:%d: divergence: other threads wait at %s:%d", where.file, where.line, m.where.file, m.where.line);
    if (++m.n_waiting < n) return false;
    m.n_waiting = 0;
    return true;
}

void fibre_main() {
    end_switch(fibres[thread], &fibres[HOST]);
    switch_to(HOST);
    for (;;) {
        (*block.body)();
        if (on_thread_exit) on_thread_exit();
        block.n_ended++;
        run_next(thread / 32);
    }
}

void start_fibre(int number) {
    char *memory = (char *)mmap(nullptr, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
    if (memory == MAP_FAILED || mprotect(memory, GUARD_BYTES, PROT_NONE)) fail("no memory for a fibre's stack");
    fibre &f = fibres[number];
    f.stack = memory + GUARD_BYTES;
    f.stack_bytes = STACK_BYTES - number % 64 * 448; /* Stacks that end alike would share cache sets. */

    thread = number;
    begin_switch(fibres[HOST], f);
    enter_stack(fibres[HOST].resume, memory + GUARD_BYTES, f.stack_bytes, fibre_main);
    end_switch(fibres[HOST], nullptr);
}

uint3 unflatten(size_t i, dim3 size) {
    return {unsigned(i % size.x), unsigned(i / size.x % size.y), unsigned(i / size.x / size.y)};
}

std::vector<size_t> shuffled(size_t n) {
    std::vector<size_t> order(n);
    std::iota(order.begin(), order.end(), 0);
    for (; n > 1; n--) std::swap(order[n - 1], order[rng_next(&rng) % n]);
    return order;
}

} // namespace

void warp_collective(void (*combine)(void *const lanes[32]), void *mine, site where) {
    warp &w = warps[thread / 32];
    if (w.collective.n_waiting && w.combine != combine)
        fail("%s:%d: divergence: other lanes wait in another kind of collective", where.file, where.line);
    w.combine = combine;
    w.lanes[thread % 32] = mine;
    if (arrive(w.collective, 32, where)) {
        combine(w.lanes);
        w.ready = ~0u;
    }
    run_next(thread / 32);
}

int barrier(int vote, site where) {
    block.votes += vote != 0;
    bool last = arrive(block.barrier, block.n_threads, where);
    if (last) {
        block.result = block.votes;
        block.votes = 0;
        ready_all();
    }
    run_next(last ? -1 : thread / 32);
    return block.result;
}

void fail(const char *format, ...) {
    va_list args;
    va_start(args, format);
    fputs("CUDA emulator: ", stderr);
    vfprintf(stderr, format, args);
    va_end(args);
    if (block.body) fprintf(stderr, " (block %u,%u,%u, thread %d)", blockIdx.x, blockIdx.y, blockIdx.z, thread);
    fputc('\n', stderr);
    abort();
}

void run_grid(dim3 grid, dim3 threads, size_t n_shared_bytes, const std::function<void()> &body) {
    gridDim = grid;
    blockDim = threads;
    block.n_threads = threads.x * threads.y * threads.z;
    while (n_fibres < block.n_threads) start_fibre(n_fibres++);
    for (int t = 0; t < block.n_threads; t++) fibres[t].index = unflatten(t, threads);

    fenced_memory memory(n_shared_bytes);
    shared = memory.data();
    shared_bytes = n_shared_bytes;
    block.body = &body;
    for (size_t b : shuffled((size_t)grid.x * grid.y * grid.z)) {
        blockIdx = unflatten(b, grid);
        memset(shared, POISON, shared_bytes);
        block.n_ended = 0;
        ready_all();
        run_next(-1);
    }
    block.body = nullptr;
    memory.check("shared memory");
}

} // namespace emu
