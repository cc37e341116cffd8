/* y = W x for floating-point weights.
 *
 * Order of addition: each output is one FP32 chain of multiply-adds over k, first to last, for any number of rows.
 * FP8 has a chain for each block, and one more that adds them up, scaled.
 *
 * A group of panels stays in the second-level cache while tiles of rows pass over it, and meanwhile the next group
 * is prefetched at an even pace. Memory and multipliers thus work at the same time, whichever is the limit.
 *
 * One or two rows are bound by memory, which a core reads about a third faster as several distant streams than as
 * one. They take several panels at once, which also gives them enough chains to keep the multipliers busy. */
#include "kernels/cpu/isa/panel.h"

enum {
    RUN = OP_ALIGN,          /* A tile's activations are packed as [k / RUN][height][RUN]. */
    GROUP_BYTES = 128 << 10, /* Of weights, when there are many rows. */
    TILES_PER_TASK = 16,
    MAX_STREAMS = 4,
    STREAM_LEAD_BYTES = 1024,
};

typedef struct {
    const segment *m;
    const float *x;
    float *packed;
    outputs out;
    int n_tiles;
    int group_panels, tasks_per_group;
} matmul_job;

/* Prefetching moves on by `pace` bytes for each line of weights that is read. */
typedef struct {
    const char *next;
    size_t pace;
} lookahead;

static __attribute__((noinline)) void store_outputs(const tile *t, int height, const segment *m, int panel,
                                                    outputs out) {
    int column = panel * panel_outputs(m), n_left = m->width - column;
    for (int r = 0; r < height; r++) {
        float *y = out.y + r * out.stride + column;
        vec_store_first(y, m->glu ? vec_silu(t->left[r]) * t->right[r] : t->left[r], n_left);
        if (!m->glu && n_left > LANES) vec_store_first(y + LANES, t->right[r], n_left - LANES);
    }
}

INLINE void end_block(tile *totals, tile *block, int height, const float scales[2]) {
    UNROLLED for (int r = 0; r < height; r++) {
        totals->left[r] = vec_fma(block->left[r], vec_splat(VEC_E4M3_UNIT * scales[0]), totals->left[r]);
        totals->right[r] = vec_fma(block->right[r], vec_splat(VEC_E4M3_UNIT * scales[1]), totals->right[r]);
    }
    tile_clear(block, height);
    keep_in_memory(totals);
}

/* The same rows times n_streams panels. One stream prefetches as `ahead` says, and two prefetch for themselves. Four
 * run fastest on the processor's own prefetching. */
SPECIALISED void multiply_tiles(panel_type type, int height, int n_streams, const segment *m, const int *panels,
                                const float *x, outputs out, lookahead ahead) {
    const int burst = MAX(CACHE_LINE / (int)step_bytes(type), 1);
    const char *w[MAX_STREAMS];
    tile tiles[MAX_STREAMS], totals[MAX_STREAMS];
    UNROLLED for (int s = 0; s < n_streams; s++) {
        w[s] = m->packs + panels[s] * m->pack_bytes;
        tile_clear(&tiles[s], height);
        if (type == PANEL_FP8) tile_clear(&totals[s], height);
    }
    for (size_t at = 0, end = m->k * step_bytes(type); at < end; x += (height - 1) * RUN) {
        for (const float *run_end = x + RUN; x < run_end;) {
            UNROLLED for (size_t i = 0; i < burst * step_bytes(type); i += CACHE_LINE) {
                if (n_streams == 1) prefetch(ahead.next), ahead.next += ahead.pace;
                UNROLLED for (int s = 0; n_streams == 2 && s < n_streams; s++)
                    prefetch(w[s] + at + i + STREAM_LEAD_BYTES);
            }
            UNROLLED for (int i = 0; i < burst; i++, x++, at += step_bytes(type)) {
                UNROLLED for (int s = 0; s < n_streams; s++) {
                    vec left, right;
                    step_load(type, w[s] + at, &left, &right);
                    tile_add(&tiles[s], height, x, RUN, left, right);
                }
            }
        }
        size_t step = at / step_bytes(type);
        if (type != PANEL_FP8 || step % LAYOUT_FP8_BLOCK) continue;
        UNROLLED for (int s = 0; s < n_streams; s++) {
            end_block(&totals[s], &tiles[s], height, panel_scales(m, panels[s], step - 1));
        }
    }
    UNROLLED for (int s = 0; s < n_streams; s++) {
        UNROLLED for (int r = 0; r < height; r++) {
            if (type != PANEL_FP8) totals[s].left[r] = tiles[s].left[r], totals[s].right[r] = tiles[s].right[r];
        }
        store_outputs(&totals[s], height, m, panels[s], out);
    }
}

INLINE void multiply_any_type(int height, int n_streams, const segment *m, const int *panels, const float *x,
                              outputs out, lookahead ahead) {
    switch (panel_type_of(m)) {
    case PANEL_BF16: multiply_tiles(PANEL_BF16, height, n_streams, m, panels, x, out, ahead); break;
    case PANEL_F16: multiply_tiles(PANEL_F16, height, n_streams, m, panels, x, out, ahead); break;
    case PANEL_FP8: multiply_tiles(PANEL_FP8, height, n_streams, m, panels, x, out, ahead); break;
    case PANEL_F32: multiply_tiles(PANEL_F32, height, n_streams, m, panels, x, out, ahead); break;
    }
}

static void multiply(int height, const segment *m, int panel, const float *x, outputs out, lookahead ahead) {
#define MULTIPLY(constant) multiply_any_type(constant, 1, m, &panel, x, out, ahead)
    FOR_TILE_HEIGHT(height, MULTIPLY)
}

static int count_stream_tasks(const matmul_job *job) { return DIV_UP(job->m->n_packs, MAX_STREAMS / job->out.n_rows); }

/* One or two rows. Each stream runs through its own part of the matrix, from one task to the next. */
static void multiply_streams(const void *context, int task, int thread) {
    (void)thread;
    const matmul_job *job = context;
    int panels[MAX_STREAMS];
    for (int s = 0, panel = task; s < MAX_STREAMS; s++, panel += count_stream_tasks(job))
        panels[s] = panel < job->m->n_packs ? panel : task;
    if (job->out.n_rows == 1)
        multiply_any_type(1, MAX_STREAMS, job->m, panels, job->packed, job->out, (lookahead){0});
    else
        multiply_any_type(2, MAX_STREAMS / 2, job->m, panels, job->packed, job->out, (lookahead){0});
}

static int tile_start(const matmul_job *job, int i) { return part_start(i, job->out.n_rows, job->n_tiles); }

static void multiply_group(const void *context, int task, int thread) {
    (void)thread;
    const matmul_job *job = context;
    const segment *m = job->m;
    int first = task / job->tasks_per_group * job->group_panels, end = MIN(first + job->group_panels, m->n_packs);
    int part = task % job->tasks_per_group, end_tile = part_start(part + 1, job->n_tiles, job->tasks_per_group);
    size_t share = m->pack_bytes / job->n_tiles;
    for (int i = part_start(part, job->n_tiles, job->tasks_per_group); i < end_tile; i++) {
        size_t row = tile_start(job, i);
        int height = tile_start(job, i + 1) - (int)row;
        for (int panel = first; panel < end; panel++) {
            lookahead ahead = {m->packs + (panel + job->group_panels) * m->pack_bytes + i * share,
                               DIV_UP(CACHE_LINE, job->n_tiles)};
            multiply(height, m, panel, job->packed + row * m->k,
                     (outputs){job->out.y + row * job->out.stride, job->out.stride, height}, ahead);
        }
    }
}

static void pack_tile(const void *context, int i, int thread) {
    (void)thread;
    const matmul_job *job = context;
    size_t k = job->m->k, first = tile_start(job, i), end = tile_start(job, i + 1);
    const float *x = job->x;
    float *to = job->packed + first * k;
    for (size_t column = 0; column < k; column += RUN)
        for (size_t row = first; row < end; row++, to += RUN) memcpy(to, x + row * k + column, sizeof(float) * RUN);
}

void panels_multiply(const cpu_device *cpu, const segment *m, const float *x, outputs out) {
    matmul_job job = {.m = m, .x = x, .packed = (float *)x, .out = out};
    job.n_tiles = DIV_UP(out.n_rows, TILE_ROWS);
    job.tasks_per_group = DIV_UP(job.n_tiles, TILES_PER_TASK);
    job.group_panels = job.n_tiles > 2 ? (int)MAX(GROUP_BYTES / m->pack_bytes, 1) : 1;
    if (out.n_rows > 1) {
        job.packed = (float *)cpu->scratch;
        pool_run(cpu->pool, pack_tile, &job, job.n_tiles);
    }
    if (out.n_rows <= 2 && count_stream_tasks(&job) >= cpu->n_threads)
        pool_run(cpu->pool, multiply_streams, &job, count_stream_tasks(&job));
    else
        pool_run(cpu->pool, multiply_group, &job, DIV_UP(m->n_packs, job.group_panels) * job.tasks_per_group);
}
