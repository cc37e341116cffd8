/* Weights as the tile reads them.
 *
 * A panel holds the TILE_COLUMNS rows of W that feed one tile, as k steps of one weight from each, so a product
 * reads memory strictly forwards. In a GLU matrix the left vector is gate rows and the right one the matching up
 * rows. Weights keep their type; parts of different types are all held as FP32.
 *
 * A layout is a panel's size, a way to fill it (matrix.c) and a way to add it to a tile (matmul.c). */
#pragma once

#include "kernels/cpu/isa/tile.h"

enum { PACKED_ROWS_BYTES = 4 << 20 }; /* Activations that one pass over the weights serves; meant to stay in cache. */

typedef struct {
    op_matrix_kind kind;
    op_type type;
    int width, k; /* Of an output row and of an input row. */
    int n_panels;
    size_t panel_bytes;
    char *panels;
} matrix;

INLINE int panel_outputs(const matrix *m) { return m->kind == OP_MATRIX_GLU ? LANES : TILE_COLUMNS; }

/* Where a column lies within a step. In BF16 the two vectors alternate, so that a shift widens one and a mask the
 * other. */
INLINE int step_slot(op_type type, int column) {
    return type == OP_BF16 ? column % LANES * 2 + column / LANES : column;
}

INLINE void step_load(op_type type, const char *step, vec *left, vec *right) {
    if (type == OP_BF16) {
        uvec pairs = (uvec)vec_load(step);
        *left = (vec)(pairs << 16);
        *right = (vec)(pairs & 0xffff0000);
    } else if (type == OP_F16) {
        *left = vec_load_f16(step);
        *right = vec_load_f16(step + sizeof(hvec));
    } else {
        *left = vec_load(step);
        *right = vec_load(step + sizeof(vec));
    }
}
