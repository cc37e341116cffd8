/* Dot products of unsigned weight codes and signed 8-bit activations. A 32-bit lane is one output, and one step
 * gives it four products.
 *
 * With VNNI or Arm's dotprod a lane adds all four into one 32-bit sum. Otherwise it holds two 16-bit sums, one for each
 * pair of bytes. Either way the steps between two calls of dot_widen are a chain, and no sum of a chain may end past
 * DOT_SUM_LIMIT. On the way it may wrap round, but no pair of products may pass the limit. */
#pragma once

#include "common/layout.h"
#include "kernels/cpu/isa/vec.h"

#if defined(NEON_VECTORS) && defined(__ARM_FEATURE_DOTPROD)
#define NEON_DOTS
#endif

/* Arm's instruction takes both operands as signed. There, a layout whose codes pass 127 has them all lowered by 128. */
#ifdef NEON_DOTS
enum { DOT_LOWERING = 128 };
#else
enum { DOT_LOWERING = 0 };
#endif

#if LANES == 16 || defined(__AVXVNNI__) || defined(NEON_DOTS)
enum { DOT_SUMS = 1, DOT_SUM_LIMIT = INT32_MAX };
#else
enum { DOT_SUMS = 2, DOT_SUM_LIMIT = INT16_MAX };
#endif

typedef uint8_t bvec __attribute__((vector_size(4 * LANES)));

/* dot_add: sums + codes . x
 * dot_widen: each lane's sums, each times its own multiplier, as one 32-bit number.
 * dot_lookup: table[code] for each byte, where code < 16.
 * dot_load_signed and dot_load_unsigned: LANES bytes, as floats.
 * dot_load_pairs: 2 * LANES signed bytes, as multipliers for two sums. */
#if defined(__AVX512VNNI__) && LANES == 16
INLINE uvec dot_add(uvec sums, uvec codes, uvec x) {
    return (uvec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)x);
}
INLINE uvec dot_widen(uvec sums, uvec multipliers) { return sums * multipliers; }
INLINE uvec dot_lookup(const void *table, uvec codes) {
    return (uvec)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table)), (__m512i)codes);
}
INLINE vec dot_load_signed(const void *from) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from))); }
INLINE vec dot_load_unsigned(const void *from) {
    return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(from)));
}
INLINE uvec dot_load_pairs(const void *from) { return (uvec)_mm512_cvtepi8_epi16(_mm256_loadu_si256(from)); }

#elif defined(__AVX2__) && LANES == 8
#ifdef __AVXVNNI__
INLINE uvec dot_add(uvec sums, uvec codes, uvec x) {
    return (uvec)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, (__m256i)x);
}
INLINE uvec dot_widen(uvec sums, uvec multipliers) { return sums * multipliers; }
#else
INLINE uvec dot_add(uvec sums, uvec codes, uvec x) {
    return (uvec)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)codes, (__m256i)x));
}
INLINE uvec dot_widen(uvec sums, uvec multipliers) {
    return (uvec)_mm256_madd_epi16((__m256i)sums, (__m256i)multipliers);
}
#endif
INLINE uvec dot_lookup(const void *table, uvec codes) {
    return (uvec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table)), (__m256i)codes);
}
INLINE vec dot_load_signed(const void *from) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from))); }
INLINE vec dot_load_unsigned(const void *from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(from)));
}
INLINE uvec dot_load_pairs(const void *from) { return (uvec)_mm256_cvtepi8_epi16(_mm_loadu_si128(from)); }

#elif defined(NEON_VECTORS)
#ifdef NEON_DOTS
INLINE uvec dot_add(uvec sums, uvec codes, uvec x) {
    return (uvec)vdotq_s32((int32x4_t)sums, (int8x16_t)codes, (int8x16_t)x);
}
INLINE uvec dot_widen(uvec sums, uvec multipliers) { return sums * multipliers; }
#else
INLINE uvec dot_add(uvec sums, uvec codes, uvec x) {
    uint16x8_t even = (uint16x8_t)((int16x8_t)((uint16x8_t)x << 8) >> 8), odd = (uint16x8_t)((int16x8_t)x >> 8);
    return (uvec)((uint16x8_t)sums + ((uint16x8_t)codes & 0xff) * even + ((uint16x8_t)codes >> 8) * odd);
}
INLINE uvec dot_widen(uvec sums, uvec multipliers) {
    int16x8_t a = (int16x8_t)sums, b = (int16x8_t)multipliers;
    return (uvec)vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b));
}
#endif
INLINE uvec dot_lookup(const void *table, uvec codes) { return (uvec)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)codes); }
INLINE vec dot_load_signed(const void *from) {
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vget_low_s8((int8x16_t)splat_word(from))))));
}
INLINE vec dot_load_unsigned(const void *from) { return vcvtq_f32_u32(vec_load_bytes(from)); }
INLINE uvec dot_load_pairs(const void *from) { return (uvec)vmovl_s8(vld1_s8(from)); }

#else
typedef uint16_t uhalves __attribute__((vector_size(4 * LANES)));
typedef int16_t ihalves __attribute__((vector_size(4 * LANES)));
INLINE uvec low_half(uvec v) { return (uvec)((ivec)(v << 16) >> 16); }
INLINE uvec high_half(uvec v) { return (uvec)((ivec)v >> 16); }

INLINE uvec dot_add(uvec sums, uvec codes, uvec x) {
    uhalves even = ((uhalves)codes & 0xff) * (uhalves)((ihalves)((uhalves)x << 8) >> 8);
    uhalves odd = ((uhalves)codes >> 8) * (uhalves)((ihalves)x >> 8);
    if (DOT_SUMS == 2) return (uvec)((uhalves)sums + even + odd);
    return sums + low_half((uvec)even) + high_half((uvec)even) + low_half((uvec)odd) + high_half((uvec)odd);
}
INLINE uvec dot_widen(uvec sums, uvec multipliers) {
    if (DOT_SUMS == 1) return sums * multipliers;
    return low_half(sums) * low_half(multipliers) + high_half(sums) * high_half(multipliers);
}
INLINE uvec dot_lookup(const void *table, uvec codes) {
    bvec bytes = (bvec)codes;
    for (int i = 0; i < 4 * LANES; i++) bytes[i] = ((const uint8_t *)table)[bytes[i]];
    return (uvec)bytes;
}
INLINE vec dot_load_signed(const void *from) {
    vec v = {0};
    for (int i = 0; i < LANES; i++) v[i] = ((const int8_t *)from)[i];
    return v;
}
INLINE vec dot_load_unsigned(const void *from) {
    vec v = {0};
    for (int i = 0; i < LANES; i++) v[i] = ((const uint8_t *)from)[i];
    return v;
}
INLINE uvec dot_load_pairs(const void *from) {
    ihalves v = {0};
    for (int i = 0; i < 2 * LANES; i++) v[i] = (int16_t)((const int8_t *)from)[i];
    return (uvec)v;
}
#endif

/* dot_add with one step of a row's activations, which `steps` has in fours. Arm loads four steps at once, and its
 * instruction picks one out. */
INLINE uvec dot_add_step(uvec sums, uvec codes, const char *steps, int step) {
#ifdef NEON_DOTS
    int8x16_t four = (int8x16_t)vec_load(steps + step / 4 * sizeof four);
#define DOT_LANE(lane) (uvec) vdotq_laneq_s32((int32x4_t)sums, (int8x16_t)codes, four, lane)
    return step % 4 == 0 ? DOT_LANE(0) : step % 4 == 1 ? DOT_LANE(1) : step % 4 == 2 ? DOT_LANE(2) : DOT_LANE(3);
#else
    return dot_add(sums, codes, splat_word(steps + step * sizeof(uint32_t)));
#endif
}

/* AVX-512's BF16 dot product adds two products to each lane's FP32 sum. AMD's processors run it at twice the rate of
 * FP32 multiply-adds. It has not been timed on others, so they do not use it. It is written in assembly so that the
 * rest of the AVX-512 kernels can run on a processor that lacks it. */
#if defined(__AVX512F__) && LANES == 16
enum { BF16_DOTS_BUILT = true };
INLINE bool dot_has_bf16(void) {
    return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_is("amd");
}
INLINE vec dot_add_bf16(vec sums, vec weight_pairs, vec x_pairs) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weight_pairs), "v"(x_pairs));
    return sums;
}
/* Widens 4 * LANES e4m3 codes to BF16. Of each 16 codes, the first 8 go to `left` and the others to `right`. The dot
 * product reads subnormal numbers as 0, so no shift can do this, and each byte of a result is looked up. */
#define E4M3_AS_BF16(c)                                                                                                \
    ((c) >= 8 ? (c)*16 + 120 * 128 : (c) >= 4 ? (c)*32 + 119 * 128 : (c) >= 2 ? (c)*64 + 118 * 128 : (c)*118 * 128)
#define E4M3_BYTE(c, shift) (uint8_t)(E4M3_AS_BF16(c) >> (shift))
#define E4M3_4(c, s) E4M3_BYTE(c, s), E4M3_BYTE((c) + 1, s), E4M3_BYTE((c) + 2, s), E4M3_BYTE((c) + 3, s)
#define E4M3_16(c, s) E4M3_4(c, s), E4M3_4((c) + 4, s), E4M3_4((c) + 8, s), E4M3_4((c) + 12, s)
#define E4M3_64(c, s)                                                                                                  \
    { E4M3_16(c, s), E4M3_16((c) + 16, s), E4M3_16((c) + 32, s), E4M3_16((c) + 48, s) }
INLINE void dot_widen_e4m3(const void *from, vec *left, vec *right) {
    static const bvec tables[2][2] = {{E4M3_64(0, 0), E4M3_64(64, 0)}, {E4M3_64(0, 8), E4M3_64(64, 8)}};
    __m512i codes = _mm512_loadu_si512(from), bytes[2] = {codes, codes};
    UNROLLED for (int i = 0; i < 2;
                  i++) __asm__("vpermi2b %2, %1, %0" : "+v"(bytes[i]) : "v"(tables[i][0]), "vm"(tables[i][1]));
    bytes[1] |= codes & _mm512_set1_epi8(INT8_MIN);
    *left = (vec)_mm512_unpacklo_epi8(bytes[0], bytes[1]);
    *right = (vec)_mm512_unpackhi_epi8(bytes[0], bytes[1]);
}
INLINE hvec dot_round_to_bf16(vec x) {
    hvec rounded;
    __asm__("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(x));
    return rounded;
}
#else
enum { BF16_DOTS_BUILT = false };
INLINE bool dot_has_bf16(void) { return false; }
vec dot_add_bf16(vec sums, vec weight_pairs, vec x_pairs); /* Never called, and so never defined. */
void dot_widen_e4m3(const void *from, vec *left, vec *right);
hvec dot_round_to_bf16(vec x);
#endif

/* Replaces each 16-bit half of each lane of n vectors by that entry of a table, which has 1 << bits, 64 to 2,048.
 * A permutation looks 32 numbers up among 64 entries, and a tree of blends chooses among the results. Even for the
 * largest table, that is faster than a gather. */
INLINE void dot_lookup_halves(const uint16_t *table, int bits, uvec *vectors, int n) {
#if defined(__AVX512BW__) && LANES == 16
    for (int i = 0; i < n; i++) {
        const __m512i indexes = (__m512i)vectors[i];
        __m512i pending[6]; /* At each level of the tree. */
        _Pragma("GCC unroll 32") for (int run = 0; run < 1 << (bits - 6); run++) {
            const uint16_t *entries = table + 64 * run;
            __m512i found =
                _mm512_permutex2var_epi16(_mm512_loadu_si512(entries), indexes, _mm512_loadu_si512(entries + 32));
            const int n_levels = __builtin_ctz(~run);
            UNROLLED for (int level = 0; level < n_levels; level++) {
                __mmask32 later = _mm512_test_epi16_mask(indexes, _mm512_set1_epi16((short)(64 << level)));
                found = _mm512_mask_blend_epi16(later, pending[level], found);
            }
            pending[n_levels] = found;
        }
        vectors[i] = (uvec)pending[bits - 6];
    }
#else
    (void)bits;
    typedef uint16_t __attribute__((may_alias)) half;
    half *halves = (half *)vectors;
    UNROLLED for (int i = 0; i < n * 2 * LANES; i++) halves[i] = table[halves[i]];
#endif
}

/* Makes the compiler compute v here. It otherwise regroups a chain's additions, and runs out of registers. */
INLINE uvec dot_pin(uvec v) {
#if defined(__AVX512F__) || (defined(__AVX2__) && LANES == 8)
    __asm__ volatile("" : "+v"(v));
#elif defined(NEON_DOTS)
    __asm__ volatile("" : "+w"(v));
#endif
    return v;
}

/* dot_add_step for two chains that share the activations. are_zero tells that their sums are both 0. In AVX2, a Zen 3
 * is fastest when both multiplications come before both additions. Given that order in C, GCC copies and spills the
 * sums. */
INLINE void dot_add_step_twice(uvec sums[2], const uvec codes[2], const char *steps, int step, bool are_zero) {
#if defined(__AVX2__) && LANES == 8 && !defined(__AVXVNNI__)
    uvec x = splat_word(steps + step * sizeof(uint32_t)), product;
    if (are_zero)
        __asm__ volatile("vpmaddubsw %2, %3, %0; vpmaddubsw %2, %4, %1"
                         : "=&x"(sums[0]), "=x"(sums[1])
                         : "x"(x), "x"(codes[0]), "x"(codes[1]));
    else
        __asm__ volatile("vpmaddubsw %2, %4, %3; vpmaddubsw %2, %5, %2; vpaddw %3, %0, %0; vpaddw %2, %1, %1"
                         : "+x"(sums[0]), "+x"(sums[1]), "+&x"(x), "=&x"(product)
                         : "x"(codes[0]), "x"(codes[1]));
#else
    (void)are_zero;
    UNROLLED for (int i = 0; i < 2; i++) sums[i] = dot_pin(dot_add_step(sums[i], codes[i], steps, step));
#endif
}
