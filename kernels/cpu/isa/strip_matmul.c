/* y = W x for integer weights.
 *
 * Order of addition: a group's products are summed exactly, as integers. Each output is one FP32 chain over the
 * groups, first to last: minus offset * sum of x, then plus scale * products. The row's scale multiplies the total.
 *
 * A task is two strips. Few rows decode the weights in registers. Many rows decode a stretch of them into the
 * first-level cache, and then pass over it as tiles. Both prefetch the next weights at an even pace. */
#include "kernels/cpu/isa/rounded.h"
#include "kernels/cpu/isa/segment.h"

enum {
    HEIGHT = 4, /* Rows of a tile. */
    PAIR = 2,   /* Its strips. */
    STRETCH = 2 * LAYOUT_SUPER_GROUP,
    MOST_DIRECT_ROWS = 2 * HEIGHT,
    LEAD_BYTES = 1024,
};

#define FOR_HEIGHT(n, CALL)                                                                                            \
    switch (n) {                                                                                                       \
        TILE_CASE(1, CALL) TILE_CASE(2, CALL) TILE_CASE(3, CALL) TILE_CASE(4, CALL) default : __builtin_unreachable(); \
    }

typedef vec pair[PAIR];

/* Where a tile reads and adds, and what it prefetches: `pace` bytes of each strip for each unit. */
typedef struct {
    const char *w[PAIR], *x;
    size_t x_stride;
    pair *totals;
    size_t lead, pace;
} cursor;

INLINE uvec splat_word(const char *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return word + (uvec){0};
}

/* Adds one group. `codes` is decoded steps, or else the unit in which the group starts at first_step. */
INLINE void add_group(coding c, bool decoded, int height, const char *const codes[PAIR], int first_step, const char *x,
                      size_t x_stride, uvec products[HEIGHT][PAIR]) {
    UNROLLED for (int chain = 0; chain < group_chains(c); chain++) {
        const int first = chain * chain_steps(c), n_steps = chain_steps(c), run = n_steps == 2 ? 2 : 1;
        uvec sums[HEIGHT][PAIR];
        UNROLLED for (int step = first; step < first + n_steps; step += run) {
            uvec w[2][PAIR];
            UNROLLED for (int i = 0; i < run; i++) UNROLLED for (int s = 0; s < PAIR; s++) w[i][s] =
                dot_pin(decoded ? (uvec)vec_load(codes[s] + (step + i) * sizeof(vec))
                                : decode_step(c, codes[s], first_step + step + i));
            UNROLLED for (int r = 0; r < height; r++) {
                const char *record = x + r * x_stride;
                UNROLLED for (int i = 0; i < run; i++) {
                    uvec q = splat_word(record + (step + i) * STEP);
                    UNROLLED for (int s = 0; s < PAIR; s++) sums[r][s] =
                        dot_pin(dot_add(step + i == first ? (uvec){0} : sums[r][s], w[i][s], q));
                }
                if (step + run < first + n_steps) continue;
                uvec multipliers = splat_word(record + record_multipliers(c) + chain * sizeof(uint32_t));
                UNROLLED for (int s = 0; s < PAIR; s++) products[r][s] =
                    dot_pin(dot_widen(sums[r][s], multipliers) + (chain ? products[r][s] : (uvec){0}));
            }
        }
    }
}

INLINE void scale_group(coding c, int height, const group_scales scales[PAIR], const char *x, size_t x_stride,
                        uvec products[HEIGHT][PAIR], pair *totals) {
    UNROLLED for (int r = 0; r < height; r++) {
        vec sum = (vec)splat_word(x + r * x_stride + record_sum(c));
        UNROLLED for (int s = 0; s < PAIR; s++) {
            vec total = vec_fma(scales[s].offset, sum, totals[r][s]);
            totals[r][s] = vec_fma(scales[s].scale, __builtin_convertvector((ivec)products[r][s], vec), total);
        }
    }
    __asm__ volatile("" ::: "memory");
}

INLINE void multiply_packed(layout_kind kind, int height, const segment *seg, cursor at) {
    const block_map map = map_block(kind, seg->layout);
    const coding c = coding_of(kind);
    const size_t unit_bytes = c.bits * sizeof(vec);
    size_t ahead = at.lead;
    for (size_t block = 0, end = seg->pack_bytes; block < end; block += map.bytes) {
        group_scales shared[PAIR];
        UNROLLED for (int s = 0; s < PAIR; s++) shared[s] = decode_block(&map, at.w[s] + block);
        for (int u = 0; u < map.n_units; u++, ahead += at.pace) {
            const char *codes[PAIR];
            UNROLLED for (int s = 0; s < PAIR; s++) {
                codes[s] = at.w[s] + block + map.codes + u * unit_bytes;
                UNROLLED for (size_t i = 0; i <= unit_bytes; i += CACHE_LINE) prefetch(at.w[s] + ahead + i);
            }
            UNROLLED for (int step = 0; step < UNIT_STEPS; step += c.group_steps, at.x += record_bytes(c)) {
                uvec products[HEIGHT][PAIR];
                add_group(c, false, height, codes, step, at.x, at.x_stride, products);
                group_scales scales[PAIR];
                UNROLLED for (int s = 0; s < PAIR; s++) scales[s] =
                    decode_group(&map, at.w[s] + block, shared[s], (u * UNIT_STEPS + step) / c.group_steps);
                scale_group(c, height, scales, at.x, at.x_stride, products, at.totals);
            }
        }
    }
}

static void multiply_packed_tile(int height, const segment *seg, const cursor *at){
#define PACKED_HEIGHT(n) multiply_packed(constant_kind, n, seg, *at)
#define PACKED_KIND(kind)                                                                                              \
    {                                                                                                                  \
        const layout_kind constant_kind = kind;                                                                        \
        FOR_HEIGHT(height, PACKED_HEIGHT)                                                                              \
    }
    FOR_INTEGER_KIND(seg->layout.kind, PACKED_KIND)}

INLINE void multiply_decoded(coding c, int height, int n_columns, const char *w, const char *x, size_t x_stride,
                             pair *totals) {
    const size_t group_bytes = decoded_group_bytes(c);
    for (const char *end = w + n_columns / (c.group_steps * STEP) * PAIR * group_bytes; w < end;
         w += PAIR * group_bytes, x += record_bytes(c)) {
        uvec products[HEIGHT][PAIR];
        add_group(c, true, height, (const char *[]){w + sizeof(group_scales), w + group_bytes + sizeof(group_scales)},
                  0, x, x_stride, products);
        scale_group(c, height, (group_scales[]){*(const group_scales *)w, *(const group_scales *)(w + group_bytes)}, x,
                    x_stride, products, totals);
    }
}

static void multiply_decoded_tile(layout_kind kind, int height, int n_columns, const char *w, const char *x,
                                  size_t x_stride, pair *totals) {
    coding c = coding_of(kind);
#define DECODED_HEIGHT(n) multiply_decoded(coding_of(constant_kind), n, n_columns, w, x, x_stride, totals)
#define DECODED_KIND(kind)                                                                                             \
    {                                                                                                                  \
        const layout_kind constant_kind = kind;                                                                        \
        FOR_HEIGHT(height, DECODED_HEIGHT)                                                                             \
    }
    if (c.group_steps < UNIT_STEPS)
        DECODED_KIND(LAYOUT_INT6_K)
    else if (group_chains(c) > 1)
        DECODED_KIND(LAYOUT_INT8)
    else
        DECODED_KIND(LAYOUT_INT4)
}

/* Returns the end of what it has read. The groups of the two strips alternate in `to`. */
INLINE const char *decode_stretch(layout_kind kind, weight_layout layout, const char *block, int n_columns, char *to) {
    const block_map map = map_block(kind, layout);
    const coding c = coding_of(kind);
    for (; n_columns; n_columns -= map.n_units * UNIT, block += map.bytes) {
        group_scales shared = decode_block(&map, block);
        for (int u = 0; u < map.n_units; u++) {
            const char *unit = block + map.codes + u * c.bits * sizeof(vec);
            UNROLLED for (int first = 0; first < UNIT_STEPS;
                          first += c.group_steps, to += PAIR * decoded_group_bytes(c)) {
                *(group_scales *)to = decode_group(&map, block, shared, (u * UNIT_STEPS + first) / c.group_steps);
                UNROLLED for (int i = 0; i < c.group_steps; i++)
                    vec_store(to + sizeof(group_scales) + i * sizeof(vec), (vec)decode_step(c, unit, first + i));
            }
        }
    }
    return block;
}

typedef struct {
    const segment *s;
    const char *rows;
    outputs out;
    int n_tasks, n_tiles;
} matmul_job;

static int tile_start(const matmul_job *job, int i) { return part_start(i, job->out.n_rows, job->n_tiles); }

static void multiply_few_rows(const matmul_job *job, cursor at) {
    const segment *s = job->s;
    at.pace = DIV_UP(s->pack_bytes, (size_t)s->k / UNIT * job->n_tiles);
    for (int i = 0; i < job->n_tiles; i++) {
        int height = tile_start(job, i + 1) - tile_start(job, i);
        at.lead = job->n_tiles == 1 ? LEAD_BYTES : s->pack_bytes + i * s->pack_bytes / job->n_tiles;
        multiply_packed_tile(height, s, &at);
        at.x += height * at.x_stride;
        at.totals += height;
    }
}

static void multiply_many_rows(const matmul_job *job, cursor at) {
    const segment *s = job->s;
    const coding c = coding_of(s->layout.kind);
    vec decoded[STRETCH / UNIT * PAIR * (UNIT_STEPS + 4)];
    for (int column = 0; column < s->k; column += STRETCH) {
        int n_columns = MIN(STRETCH, s->k - column);
        const char *start = at.w[0];
        for (int i = 0; i < PAIR; i++) {
#define DECODE(kind)                                                                                                   \
    at.w[i] = decode_stretch(kind, s->layout, at.w[i], n_columns, (char *)decoded + i * decoded_group_bytes(c))
            FOR_INTEGER_KIND(s->layout.kind, DECODE)
        }
        const char *x = at.x + column / (c.group_steps * STEP) * record_bytes(c);
        size_t ahead = 0, share = DIV_UP(s->pack_bytes * STRETCH / s->k, job->n_tiles);
        (void)start;
        for (int i = 0, row = 0, end; i < job->n_tiles; i++, row = end) {
            end = tile_start(job, i + 1);
            for (; ahead < (i + 1) * share; ahead += CACHE_LINE)
                for (int j = 0; j < PAIR; j++) prefetch(at.w[j] + ahead);
            multiply_decoded_tile(s->layout.kind, end - row, n_columns, (const char *)decoded, x + row * at.x_stride,
                                  at.x_stride, at.totals + row);
        }
    }
}

/* A task takes a strip from each half of the segment: gate and up, or else two streams that memory serves faster
 * than one. */
static void multiply_pair(const void *context, int task, int thread) {
    (void)thread;
    const matmul_job *job = context;
    const segment *s = job->s;
    const outputs out = job->out;
    const int strips[PAIR] = {task, MIN(task + job->n_tasks, s->n_packs - 1)};
    pair totals[STRIP_MAX_ROWS];
    memset(totals, 0, out.n_rows * sizeof *totals);
    cursor at = {.w = {s->packs + strips[0] * s->pack_bytes, s->packs + strips[1] * s->pack_bytes},
                 .x = job->rows + ROUNDED_HEADER,
                 .x_stride = rounded_row_bytes(coding_of(s->layout.kind), s->k),
                 .totals = totals};
    (out.n_rows <= MOST_DIRECT_ROWS ? multiply_few_rows : multiply_many_rows)(job, at);

    for (int r = 0; r < out.n_rows; r++) {
        float scale = *(const float *)(job->rows + r * at.x_stride), *y = out.y + r * out.stride;
        if (s->glu)
            vec_store(y + task * LANES, vec_silu(totals[r][0] * scale) * (totals[r][1] * scale));
        else
            for (int i = 0; i < PAIR && task + i * job->n_tasks < s->n_packs; i++)
                vec_store_first(y + strips[i] * LANES, totals[r][i] * scale, s->width - strips[i] * LANES);
    }
}

void strips_multiply(const cpu_device *cpu, const segment *s, outputs out) {
    matmul_job job = {s, cpu->scratch, out, DIV_UP(s->n_packs, PAIR), DIV_UP(out.n_rows, HEIGHT)};
    pool_run(cpu->pool, multiply_pair, &job, job.n_tasks);
}
