#include "common/layout.h"

#include "common/mem.h"

#include <stdlib.h>

enum { SMALLEST_GROUP = 16, SMALLEST_BLOCK = 32 };

static const struct {
    const char *name;
    int code_bits, group;
    op_type scale_type;
} kinds[LAYOUT_KINDS] = {
    [LAYOUT_PLAIN] = {.name = "plain"},          [LAYOUT_INT8] = {"int8", 8, 32, OP_F16},
    [LAYOUT_INT4] = {"int4", 4, 32, OP_F16},     [LAYOUT_INT4_ZERO] = {"int4_zero", 4, 128, OP_F16},
    [LAYOUT_NL4] = {"nl4", 4, 32, OP_F16},       [LAYOUT_FP8] = {"fp8", 8, LAYOUT_FP8_BLOCK, OP_F32},
    [LAYOUT_INT4_K] = {"int4_k", 4, 32, OP_F16}, [LAYOUT_INT5_K] = {"int5_k", 5, 32, OP_F16},
    [LAYOUT_INT6_K] = {"int6_k", 6, 16, OP_F16}, [LAYOUT_NL4_K] = {"nl4_k", 4, 32, OP_F16},
};

weight_layout layout_of(layout_kind kind) { return (weight_layout){kind, kinds[kind].group, kinds[kind].scale_type}; }
const char *layout_name(layout_kind kind) { return kinds[kind].name; }
int layout_code_bits(layout_kind kind) { return kinds[kind].code_bits; }

layout_rows layout_rows_new(int n_rows, int n_columns) {
    size_t n = (size_t)n_rows * n_columns, n_blocks = n / SMALLEST_BLOCK, n_groups = n / SMALLEST_GROUP;
    float *scales = mem_zalloc(2 * n_blocks * sizeof *scales + n + 2 * n_groups, 1);
    uint8_t *codes = (uint8_t *)(scales + 2 * n_blocks);
    return (layout_rows){codes, scales, scales + n_blocks, (int8_t *)codes + n, codes + n + n_groups};
}

void layout_rows_free(layout_rows *rows) { free(rows->scales); }

op_part op_plain_part(op_type type, int n_rows, const void *data, size_t stride_bytes) {
    return (op_part){.type = type, .n_rows = n_rows, .data = data, .stride_bytes = stride_bytes};
}

void op_part_read(const op_part *part, layout_span span, float *values) {
    if (part->layout.kind == LAYOUT_PLAIN) {
        for (int r = 0; r < span.n_rows; r++) {
            const char *row = (const char *)part->data + (span.first_row + r) * part->stride_bytes;
            for (int c = 0; c < span.n_columns; c++) *values++ = op_load(part->type, row, span.first_column + c);
        }
        return;
    }
    layout_rows rows = layout_rows_new(span.n_rows, span.n_columns);
    part->unpack(part, span, &rows);
    for (size_t i = 0; i < (size_t)span.n_rows * span.n_columns; i++) values[i] = layout_value(part->layout, &rows, i);
    layout_rows_free(&rows);
}
