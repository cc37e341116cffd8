/* y = W x for the compact layouts, a pair of strips at a time.
 *
 * These weights cost more to decode than others. So each unit is decoded once, into registers, and all the rows pass
 * over it with their totals in memory. That takes no kernel for each number of rows.
 *
 * Order of addition: a group's products are summed exactly, as integers. Each output is one FP32 chain over the units,
 * first to last, which adds the scaled products and then each group's offset times its sum of x. No row's bits depend
 * on another's. */
#include "kernels/cpu/isa/compact.h"

enum {
    HELD_STRIPS = MANY_REGISTERS ? PAIR : 1, /* Those whose units fit the registers together. */
    LEAD_BYTES = 2048,                       /* How far ahead of itself it prefetches in each strip. */
    /* Many rows go so many at a time. AVX2 adds its products in an instruction of their own, and a lone row's chain of
     * those keeps a Zen 3 waiting. */
    TALL = LANES == 8 && DOT_SUMS == 2 ? 4 : 1,
};

/* A decoded unit of one strip. Where sums are 16 bits wide, each half of the unit has its own, and widening them
 * applies the sub-scales. Otherwise each group has a chain, and its scale includes its sub-scale. */
typedef struct {
    uvec codes[UNIT_STEPS], sub_scales;
    vec scales[2], offsets[2];
} held_unit;

/* Q2_K's codes times its sub-scales still fit bytes. With 32-bit sums one chain then takes both groups, from zero. */
INLINE bool scales_codes(coding c) { return DOT_SUMS == 1 && c.n_mins == 2; }

INLINE void decode_unit(const block_map *map, const open_block *block, size_t unit, held_unit *w) {
    const coding c = compact_coding(map->layout.kind);
    const int n_groups = UNIT / map->layout.group;
    uvec sub_scales[2];
    UNROLLED for (int g = 0; g < n_groups; g++) {
        sub_scales[g] = decode_sub_scales(map, block, unit * n_groups + g);
        vec scale = layout_two_level(map->layout) ? block->scale * as_floats(sub_scales[g]) : block->scale;
        w->scales[g] = DOT_SUMS == 1 && !scales_codes(c) ? scale : block->scale;
        if (!c.n_mins) continue;
        vec offset = -decode_mins(map, block, unit * n_groups + g);
        w->offsets[g] = scales_codes(c) ? offset : vec_fma(scale, vec_splat((float)c.zero), offset);
    }
    UNROLLED for (int i = 0; i < UNIT_STEPS; i++) {
        uvec codes = decode_compact_step(map, block, unit, i);
        w->codes[i] = dot_pin(scales_codes(c) ? codes * sub_scales[i * n_groups / UNIT_STEPS] : codes);
    }
    w->sub_scales = (sub_scales[0] & 0xffff) | sub_scales[n_groups - 1] << 16;
}

/* Scales one row's sums for a unit, and adds them to its total. `floats` is the end of the row's record. */
INLINE vec add_sums(coding c, const held_unit *w, const uvec *sums, int n_chains, const char *floats, vec total) {
    vec multiplier = (vec)splat_word(floats);
    if (DOT_SUMS == 1 && n_chains == 2) {
        vec products = vec_fma(as_floats(sums[1]), w->scales[1], as_floats(sums[0]) * w->scales[0]);
        total = vec_fma(products, multiplier, total);
    } else {
        uvec products = DOT_SUMS == 1 ? sums[0] : dot_widen(sums[0], w->sub_scales);
        if (n_chains == 2) products += dot_widen(sums[1], w->sub_scales);
        total = vec_fma(as_floats(products), w->scales[0] * multiplier, total);
    }
    UNROLLED for (int g = 0; g < c.n_mins; g++) {
        total = vec_fma(w->offsets[g], (vec)splat_word(floats + (1 + g) * sizeof(float)), total);
    }
    return total;
}

/* Adds the products of n rows with the held units, which start at strip `first`, to their totals. */
INLINE void multiply_unit(coding c, const held_unit *w, int first, tile_rows x, int n) {
    const int n_chains = scales_codes(c) ? 1 : c.n_chains, length = UNIT_STEPS / n_chains;
    uvec sums[TALL][HELD_STRIPS][2];
    UNROLLED for (int step = 0; step < UNIT_STEPS; step++) {
        const int chain = step / length;
        UNROLLED for (int r = 0; r < n; r++) {
            const char *record = x.records + r * x.stride;
            uvec start =
                scales_codes(c) ? (uvec){0} : splat_word(record + record_integers(c) + chain * sizeof(uint32_t));
            UNROLLED for (int s = 0; s < HELD_STRIPS; s++) {
                sums[r][s][chain] =
                    dot_pin(dot_add_step(step % length ? sums[r][s][chain] : start, w[s].codes[step], record, step));
            }
        }
    }
    UNROLLED for (int r = 0; r < n; r++) {
        vec *totals = x.totals[r] + first;
        UNROLLED for (int s = 0; s < HELD_STRIPS; s++) {
            totals[s] = add_sums(c, &w[s], sums[r][s], n_chains, x.records + r * x.stride + record_float(c), totals[s]);
        }
    }
}

INLINE void multiply_rows(coding c, const held_unit *w, int first, tile_rows x, int n_rows, int height) {
    pair *const end = x.totals + n_rows;
    for (; height > 1 && end - x.totals >= height; x.totals += height, x.records += height * x.stride)
        multiply_unit(c, w, first, x, height);
    for (; x.totals < end; x.totals++, x.records += x.stride) multiply_unit(c, w, first, x, 1);
}

SPECIALISED void multiply(layout_kind kind, int height, const segment *s, const char *const *strips, ptrdiff_t to_next,
                          tile_rows x, int n_rows) {
    const block_map map = map_compact_block(kind, s->layout);
    const coding c = compact_coding(kind);
    const size_t gap = strips[1] - strips[0], pace = map.bytes / map.n_units;
    const char *end = strips[0] + s->pack_bytes, *next = strips[0] + MIN(LEAD_BYTES, s->pack_bytes);
    ptrdiff_t jump = to_next - (ptrdiff_t)s->pack_bytes;
    memset(x.totals, 0, n_rows * sizeof *x.totals);
    for (const char *stored = strips[0]; stored < end; stored += map.bytes) {
        open_block blocks[PAIR];
        UNROLLED for (int i = 0; i < PAIR; i++) open_compact_block(&map, s->layout, stored + i * gap, &blocks[i]);
        for (size_t unit = 0; unit < (size_t)map.n_units; unit++, next += pace, x.records += record_bytes(c)) {
            if (next >= end) next += jump, jump = 0;
            UNROLLED for (size_t i = 0; i <= c.bits * sizeof(vec); i += CACHE_LINE) {
                prefetch_near(next + i), prefetch_near(next + gap + i);
            }
            UNROLLED for (int first = 0; first < PAIR; first += HELD_STRIPS) {
                held_unit w[HELD_STRIPS];
                UNROLLED for (int i = 0; i < HELD_STRIPS; i++) decode_unit(&map, &blocks[first + i], unit, &w[i]);
                multiply_rows(c, w, first, x, n_rows, height);
            }
        }
    }
}

void compact_multiply(const segment *s, const char *const strips[PAIR], ptrdiff_t to_next, tile_rows x, int n_rows) {
#define MULTIPLY(kind)                                                                                                 \
    if (TALL > 1 && n_rows >= 2 * TALL)                                                                                \
        multiply(kind, TALL, s, strips, to_next, x, n_rows);                                                           \
    else                                                                                                               \
        multiply(kind, 1, s, strips, to_next, x, n_rows)
    FOR_COMPACT_KIND(s->layout.kind, MULTIPLY)
}
