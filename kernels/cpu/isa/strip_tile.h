/* The register tile of products with integer weights: a few quantised rows times a pair of strips.
 *
 * Order of addition: a group's products are summed exactly, as integers. Each output is one FP32 chain over the
 * groups, first to last, which adds offset * sum of x and then scale * products. A centred coding adds only (scale *
 * multiplier) * products, or with halves scale * (products * multiplier). So a tile's height changes no bit. */
#pragma once

#include "kernels/cpu/isa/activations.h"

/* HEIGHT and DECODED_HEIGHT are the most rows in a tile of packed weights and of decoded ones, as registers allow.
 * AVX-512's 32 registers also hold the running totals, and a tile so tall that decoding the weights costs it little.
 * With 16 registers the totals stay in memory, and many rows share weights decoded beforehand. */
enum {
    PAIR = 2,
    MANY_REGISTERS = LANES == 16,
    FEW_INSTRUCTIONS = LANES > 4 || DOT_SUMS == 1, /* A step takes one or two, and needs no registers of its own. */
    HEIGHT = MANY_REGISTERS     ? 6
             : LANES == 8       ? 5
             : FEW_INSTRUCTIONS ? 4
                                : 2,
    DECODED_HEIGHT = FEW_INSTRUCTIONS ? 5 : 2,
};

typedef vec pair[PAIR];

typedef struct {
    coding coding;
    int height;
    bool decoded;
} tile_shape;

/* A tile's rows: their records for one group, and their running totals. */
typedef struct {
    const char *records;
    size_t stride;
    pair *totals;
} tile_rows;

typedef struct {
    uvec at[MAX((int)HEIGHT, (int)DECODED_HEIGHT)][PAIR];
} tile_sums;

INLINE vec as_floats(uvec v) { return __builtin_convertvector((ivec)v, vec); }

/* Adds steps [first, first + n) to the chain's sums. `codes` is where the group's decoded steps start; or else its
 * unit, in which it starts at unit_step. A short chain is done whole, row by row, so its sums take few registers. */
INLINE void add_steps(tile_shape t, tile_rows x, const char *const *codes, int unit_step, int first, int n,
                      tile_sums *sums, tile_sums *products) {
    const int length = chain_steps(t.coding), chain = first / length;
    uvec w[SHORT_CHAIN][PAIR];
    UNROLLED for (int i = 0; i < n; i++) {
        UNROLLED for (int s = 0; s < PAIR; s++) {
            w[i][s] = dot_pin(t.decoded ? (uvec)vec_load(codes[s] + (first + i) * sizeof(vec))
                                        : decode_step(t.coding, codes[s], unit_step + first + i));
        }
    }
    UNROLLED for (int r = 0; r < t.height; r++) {
        const char *record = x.records + r * x.stride;
        const char *integers = record + record_integers(t.coding) + chain * sizeof(uint32_t);
        if (first % length == 0) sums->at[r][0] = sums->at[r][1] = t.coding.centred ? splat_word(integers) : (uvec){0};
        UNROLLED for (int i = 0; i < n; i++) {
            dot_add_step_twice(sums->at[r], w[i], record, first + i, (first + i) % length == 0 && !t.coding.centred);
        }
        if ((first + n) % length) continue;
        uvec multipliers = splat_word(integers);
        UNROLLED for (int s = 0; s < PAIR; s++) {
            uvec earlier = chain ? products->at[r][s] : (uvec){0};
            products->at[r][s] =
                t.coding.centred ? sums->at[r][s] : dot_pin(earlier + dot_widen(sums->at[r][s], multipliers));
        }
    }
}

INLINE void multiply_group(tile_shape t, tile_rows x, const char *const *codes, int unit_step, tile_sums *products) {
    const int n = chain_steps(t.coding) == SHORT_CHAIN ? SHORT_CHAIN : 1;
    tile_sums sums;
    UNROLLED for (int step = 0; step < t.coding.group_steps; step += n) {
        add_steps(t, x, codes, unit_step, step, n, &sums, products);
    }
}

INLINE vec scale_halves(uvec sums, group_scales scales) {
    vec first = as_floats(dot_widen(sums, 1 + (uvec){0})), second = as_floats((uvec)((ivec)sums >> 16));
    return vec_fma(second, scales.offset, first * scales.scale);
}

INLINE void add_products(tile_shape t, tile_rows x, const group_scales *scales, const tile_sums *products) {
    UNROLLED for (int r = 0; r < t.height; r++) {
        vec factor = (vec)splat_word(x.records + r * x.stride + record_float(t.coding));
        UNROLLED for (int s = 0; s < PAIR; s++) {
            vec *total = &x.totals[r][s];
            uvec product = products->at[r][s];
            if (t.coding.halves && t.coding.fp4)
                *total = vec_fma(scale_halves(product, scales[s]), factor, *total);
            else if (t.coding.halves)
                *total =
                    vec_fma(scales[s].scale, as_floats(dot_widen(product, (uvec)scales[s].offset)) * factor, *total);
            else if (t.coding.centred)
                *total = vec_fma(scales[s].scale * factor, as_floats(product), *total);
            else
                *total = vec_fma(scales[s].scale, as_floats(product), vec_fma(scales[s].offset, factor, *total));
        }
    }
    if (!MANY_REGISTERS) keep_in_memory(x.totals);
}
