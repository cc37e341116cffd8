/* Arithmetic, the monotonic clock and a seeded generator: small enough to inline. */
#pragma once

#include <stdint.h>
#include <sys/param.h> /* MIN, MAX */
#include <time.h>

#define UNUSED __attribute__((unused))
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define DIV_UP(a, b) (((a) + (b)-1) / (b))
#define ROUND_UP(a, b) (DIV_UP(a, b) * (b))

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)
#define MS_NS ((uint64_t)1000000)
#define SECOND_NS ((uint64_t)1000000000)

static inline uint64_t clock_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * SECOND_NS + (uint64_t)now.tv_nsec;
}

/* SplitMix64, for test data and dummy weights. Any state is a good seed. */
static inline uint64_t rng_next(uint64_t *state) {
    uint64_t z = *state += 0x9e3779b97f4a7c15u;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    z = (z ^ z >> 27) * 0x94d049bb133111ebu;
    return z ^ z >> 31;
}
static inline uint32_t rng_below(uint64_t *state, uint32_t n) { return (uint32_t)((rng_next(state) >> 32) * n >> 32); }
static inline float rng_signed(uint64_t *state) { return (float)(rng_next(state) >> 40) * 0x1p-23f - 1; } /* [-1, 1) */
