/* Repacking weights into panels, and reading single rows back out of them. */
#include "kernels/cpu/isa/matrix.h"

#include "kernels/cpu/isa/device.h"

enum { PACK_STEPS = 128 }; /* Steps filled together: their part of the panel stays in the first-level cache. */
enum { MAX_K = PACKED_ROWS_BYTES / sizeof(float) / TILE_ROWS };

static matrix describe(const op_matrix_desc *desc) {
    matrix m = {.kind = desc->kind, .type = desc->parts[0].type, .k = desc->k};
    for (int i = 1; i < desc->n_parts; i++)
        if (desc->parts[i].type != m.type) m.type = OP_F32;
    m.width = m.kind == OP_MATRIX_GLU ? desc->n / 2 : desc->n;
    m.n_panels = DIV_UP(m.width, panel_outputs(&m));
    m.panel_bytes = op_type_bytes(m.type) * TILE_COLUMNS * m.k;
    return m;
}

uint64_t cpu_matrix_bytes(op_device *dev, const op_matrix_desc *desc) {
    (void)dev;
    matrix m = describe(desc);
    return m.n_panels * m.panel_bytes + sizeof m;
}

typedef struct {
    const matrix *m;
    const op_matrix_desc *desc;
} pack_job;

static void pack_column(op_type type, char *to, op_type from_type, const char *from, int n) {
    if (type == OP_F32)
        for (size_t i = 0; i < (size_t)n; i++) op_store(OP_F32, to, i * TILE_COLUMNS, op_load(from_type, from, i));
    else
        UNROLLED for (size_t i = 0; i < (size_t)n; i++) memcpy(to + 2 * i * TILE_COLUMNS, from + 2 * i, 2);
}

static void pack_panel(const void *context, int panel, int thread) {
    (void)thread;
    const pack_job *job = context;
    const matrix *m = job->m;
    for (int first = 0; first < m->k; first += PACK_STEPS) {
        for (int column = 0; column < TILE_COLUMNS; column++) {
            int index = panel * panel_outputs(m) + column % panel_outputs(m) + column / panel_outputs(m) * m->width;
            op_type type;
            const char *row = host_matrix_row(job->desc, index, &type);
            if (!row) continue;
            size_t slot = (size_t)first * TILE_COLUMNS + step_slot(m->type, column);
            pack_column(m->type, m->panels + panel * m->panel_bytes + slot * op_type_bytes(m->type), type,
                        row + first * op_type_bytes(type), MIN(PACK_STEPS, m->k - first));
        }
    }
}

op_matrix *cpu_matrix_new(op_device *dev, const op_matrix_desc *desc, errmsg *err) {
    if (desc->k > MAX_K) {
        err_set(err, "a matrix has %d columns, and the CPU kernels take at most %d", desc->k, MAX_K);
        return NULL;
    }
    matrix layout = describe(desc);
    if (!(layout.panels = host_alloc(dev, cpu_matrix_bytes(dev, desc), err))) return NULL;
    pool_run(((cpu_device *)dev)->pool, pack_panel, &(pack_job){&layout, desc}, layout.n_panels);
    return memcpy(layout.panels + layout.n_panels * layout.panel_bytes, &layout, sizeof layout);
}

typedef struct {
    const matrix *m;
    const uint32_t *tokens;
    float *residual;
} embed_job;

static void embed_row(const void *context, int row, int thread) {
    (void)thread;
    const embed_job *job = context;
    const matrix *m = job->m;
    const char *panel = m->panels + job->tokens[row] / TILE_COLUMNS * m->panel_bytes;
    size_t slot = step_slot(m->type, (int)(job->tokens[row] % TILE_COLUMNS)), k = m->k;
    for (size_t i = 0; i < k; i++) job->residual[row * k + i] = op_load(m->type, panel, i * TILE_COLUMNS + slot);
}

void cpu_embed(op_device *dev, float *residual, const op_matrix *table, const op_batch *batch) {
    embed_job job = {(const matrix *)table, batch->tokens, residual};
    pool_run(((cpu_device *)dev)->pool, embed_row, &job, batch->n_rows);
}
