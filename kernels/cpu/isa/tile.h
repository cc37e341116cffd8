/* The register tile behind every matrix product here: up to TILE_ROWS rows of outputs, two vectors wide.
 *
 * A lane is one output element, and adds its products first to last in a single chain of multiply-adds. Nothing is
 * summed across lanes, so an element has the same bits in a tile of any height. */
#pragma once

#include "kernels/cpu/isa/vec.h"

enum { TILE_COLUMNS = 2 * LANES, CACHE_LINE = 64 };

/* FOR_TILE_HEIGHT(n, CALL) runs CALL(n) with n as a constant, so that the tile stays in registers. */
#define TILE_CASE(n, CALL)                                                                                             \
    case n:                                                                                                            \
        CALL(n);                                                                                                       \
        break;
#define TILE_CASES_TO_6(CALL)                                                                                          \
    TILE_CASE(1, CALL) TILE_CASE(2, CALL) TILE_CASE(3, CALL) TILE_CASE(4, CALL) TILE_CASE(5, CALL) TILE_CASE(6, CALL)
#if LANES == 16 /* There are 32 registers. */
enum { TILE_ROWS = 12 };
#define TILE_CASES(CALL)                                                                                               \
    TILE_CASES_TO_6(CALL)                                                                                              \
    TILE_CASE(7, CALL) TILE_CASE(8, CALL) TILE_CASE(9, CALL) TILE_CASE(10, CALL) TILE_CASE(11, CALL) TILE_CASE(12, CALL)
#else
enum { TILE_ROWS = 6 };
#define TILE_CASES TILE_CASES_TO_6
#endif
#define FOR_TILE_HEIGHT(n, CALL)                                                                                       \
    switch (n) { TILE_CASES(CALL) default : __builtin_unreachable(); }

typedef struct {
    vec left[TILE_ROWS], right[TILE_ROWS];
} tile;

INLINE void tile_clear(tile *t, int height) {
    UNROLLED for (int r = 0; r < height; r++) t->left[r] = t->right[r] = (vec){0};
}

/* Row r += x[r * x_stride] * (left, right). */
INLINE void tile_add(tile *t, int height, const float *x, int x_stride, vec left, vec right) {
    UNROLLED for (int r = 0; r < height; r++) {
        vec factor = vec_splat(x[r * x_stride]);
        t->left[r] = vec_fma(factor, left, t->left[r]);
        t->right[r] = vec_fma(factor, right, t->right[r]);
    }
}

INLINE void tile_store(const tile *t, int height, float *y, size_t y_stride, bool with_right) {
    UNROLLED for (int r = 0; r < height; r++) {
        vec_store(y + r * y_stride, t->left[r]);
        if (with_right) vec_store(y + r * y_stride + LANES, t->right[r]);
    }
}

/* Where part i starts when n things are dealt into n_parts runs of nearly equal length. Eight rows run faster as
 * two tiles of four than as six and two. */
INLINE int part_start(int i, int n, int n_parts) { return (int)((int64_t)i * n / n_parts); }
