/* A matrix is held as a few segments: runs of its rows that have one layout. Floating-point weights are packed in
 * panels (panel.h), and integer weights in strips (strip.h). */
#pragma once

#include "kernels/cpu/isa/device.h"

enum { MAX_K = 1 << 16 };

typedef struct {
    weight_layout layout;
    op_type type; /* Of plain weights. */
    bool glu;     /* It has gate and up rows, `width` of each. */
    int width, k; /* Outputs and inputs. */
    int n_packs;  /* Panels or strips. */
    size_t pack_bytes;
    char *packs;
    const int *chosen; /* If not NULL, strips_multiply takes only these n_packs strips. */
} segment;

/* Rows of results, `stride` floats apart. */
typedef struct {
    float *y;
    size_t stride;
    int n_rows;
} outputs;

#define panels_measure PER_ISA(panels_measure)
#define panels_fill PER_ISA(panels_fill)
#define panels_read_row PER_ISA(panels_read_row)
#define panels_multiply PER_ISA(panels_multiply)
#define strips_measure PER_ISA(strips_measure)
#define strips_fill PER_ISA(strips_fill)
#define strips_read_row PER_ISA(strips_read_row)
#define strips_round_rows PER_ISA(strips_round_rows)
#define strips_multiply PER_ISA(strips_multiply)

/* measure sets n_packs and pack_bytes. fill packs a segment's own parts into zeroed memory. */
void panels_measure(segment *s);
void panels_fill(const cpu_device *cpu, const segment *s, const op_matrix_desc *parts);
void panels_read_row(const segment *s, int row, float *values);
void panels_multiply(const cpu_device *cpu, const segment *s, const float *x, outputs out); /* Uses the scratch. */

void strips_measure(segment *s);
void strips_fill(const cpu_device *cpu, const segment *s, const op_matrix_desc *parts);
void strips_read_row(const segment *s, int row, float *values);
/* Leaves x in the scratch, for strips_multiply with any segment of the same kind of layout. */
void strips_round_rows(const cpu_device *cpu, const segment *s, const float *x, int n_rows);
void strips_multiply(const cpu_device *cpu, const segment *s, outputs out);

enum {
    STRIP_MAX_ROWS = 128,        /* In one call. */
    PACKED_ROWS_BYTES = 4 << 20, /* The scratch that either multiply may use: 4 bytes for each element of x. */
};
