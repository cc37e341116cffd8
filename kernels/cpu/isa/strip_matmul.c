/* y = W x for integer weights, a pair of strips at a time.
 *
 * Tiles of rows decode the weights in registers as they stream in. Without AVX-512's registers that is slow for
 * many rows. A stretch of the pair is then decoded into the first-level cache, and tiles pass
 * over it while the next stretch is prefetched. */
#include "kernels/cpu/isa/compact.h"

enum {
    STRETCH = 2 * LAYOUT_SUPER_GROUP,          /* Columns: about 10 KiB, decoded. */
    LEAD_BYTES = MANY_REGISTERS ? 3584 : 2048, /* How far ahead of itself a lone tile prefetches. */
    TASK_PRODUCTS = 1 << 20,
    TASKS_PER_THREAD = 16,
};

typedef struct {
    const segment *s;
    const char *rows; /* Quantised. */
    size_t row_bytes;
    outputs out;
    int n_tiles, least_height, n_taller; /* The first n_taller tiles have one row more than the rest. */
    /* A lone tile prefetches LEAD_BYTES ahead of itself. Several each prefetch an equal share of the next pair.
     * In bytes of a strip: where the first tile starts, what each prefetches in all, and what for each unit. */
    size_t lead, tile_share, pace;
    int n_pairs, n_tasks;
    const char *next; /* As in segment_part. */
    /* Pair i is strip i * pair_step, and the one `gap` after it. Gate and up lie half a segment apart.
     * So do packed strips, since memory serves two streams faster than one. Decoded strips are neighbours, since their
     * many rows are better written as whole cache lines. */
    int pair_step, gap;
} matmul_job;

typedef struct {
    const matmul_job *job;
    int strips[PAIR];
    const char *weights[PAIR];
    ptrdiff_t to_next; /* From the weights of this pair to those of the one that the thread takes next. */
    pair totals[STRIP_MAX_ROWS];
} pair_work;

static tile_rows rows_from(pair_work *p, int first, size_t record_offset) {
    const matmul_job *job = p->job;
    return (tile_rows){job->rows + first * job->row_bytes + ROW_HEADER_BYTES + record_offset, job->row_bytes,
                       p->totals + first};
}

INLINE void store_outputs(const pair_work *p, int first, int end) {
    const matmul_job *job = p->job;
    int left = p->strips[0] * LANES, right = p->strips[1] * LANES, width = job->s->width;
    for (int r = first; r < end; r++) {
        float scale = *(const float *)(job->rows + r * job->row_bytes);
        pair y = {scale_rows(job->s, left, p->totals[r][0]) * scale,
                  scale_rows(job->s, right, p->totals[r][1]) * scale};
        if (job->s->swiglu) {
            put_output(&job->out, r, left, vec_silu(y[0]) * y[1], LANES);
        } else {
            put_output(&job->out, r, left, y[0], width - left);
            if (right != left) put_output(&job->out, r, right, y[1], width - right);
        }
    }
}

/* ---- Packed weights ---- */

/* Prefetching starts `start` bytes into each strip of the pair, and moves on by `pace` bytes for each unit. Past the
 * pair's end, it goes on in the next pair. */
typedef struct {
    size_t start, pace;
} lookahead;

/* Prefetches a unit's share of both strips. With AVX-512, tiles that share a pair prefetch only into the second-level
 * cache. A tile of less than half of HEIGHT is always alone. */
INLINE void prefetch_unit(const matmul_job *job, int height, const char *at, size_t gap, size_t unit_bytes) {
    if (!MANY_REGISTERS || 2 * height < HEIGHT || job->n_tiles == 1) {
        UNROLLED for (size_t i = 0; i <= unit_bytes; i += CACHE_LINE) prefetch_near(at + i),
            prefetch_near(at + gap + i);
    } else if (job->pace > CACHE_LINE) {
        UNROLLED for (size_t i = 0; i <= unit_bytes; i += CACHE_LINE) prefetch(at + i), prefetch(at + gap + i);
    } else {
        prefetch(at), prefetch(at + gap);
    }
}

SPECIALISED void multiply_packed(weight_layout layout, int height, const pair_work *p, tile_rows x, lookahead ahead) {
    const block_map map = map_block(layout.kind, layout);
    const tile_shape t = {coding_of(layout.kind), height, false};
    const size_t unit_bytes = t.coding.bits * sizeof(vec), gap = p->weights[1] - p->weights[0];
    const size_t pack_bytes = p->job->s->pack_bytes;
    /* Scales that are cheap to decode must not take registers from the sums, if there are few. */
    const bool reads_scales_late = !MANY_REGISTERS && !layout_two_level(layout) && !layout_has_offsets(layout);
    pair totals[HEIGHT], *results = x.totals;
    x.totals = MANY_REGISTERS ? totals : results;
    UNROLLED for (int r = 0; r < height; r++) x.totals[r][0] = x.totals[r][1] = (vec){0};

    const char *block = p->weights[0], *end = block + pack_bytes, *next = block + ahead.start;
    for (ptrdiff_t jump = p->to_next - (ptrdiff_t)pack_bytes; block < end; block += map.bytes) {
        if (next >= end) next += jump, jump = 0;
        group_scales shared[PAIR] = {decode_block(&map, block), decode_block(&map, block + gap)};
        const char *unit = block + map.codes;
        for (size_t group = 0; unit < block + map.bytes; unit += unit_bytes, next += ahead.pace) {
            prefetch_unit(p->job, height, next, gap, unit_bytes);
            UNROLLED for (int step = 0; step < UNIT_STEPS; step += t.coding.group_steps, group++) {
                tile_sums products;
                multiply_group(t, x, (const char *[]){unit, unit + gap}, step, &products);
                if (reads_scales_late) {
                    keep_in_memory(x.totals); /* No load moves up past this. */
                    UNROLLED for (int s = 0; s < PAIR; s++) shared[s] = decode_block(&map, block + s * gap);
                }
                const group_scales scales[PAIR] = {decode_group(&map, block, shared[0], group),
                                                   decode_group(&map, block + gap, shared[1], group)};
                add_products(t, x, scales, &products);
                x.records += record_bytes(t.coding);
            }
        }
    }
    UNROLLED for (int r = 0; MANY_REGISTERS && r < height; r++) {
        results[r][0] = totals[r][0];
        results[r][1] = totals[r][1];
    }
}

INLINE void multiply_any_height(weight_layout layout, int height, const pair_work *p, tile_rows x, lookahead ahead) {
#define IF_HEIGHT(n)                                                                                                   \
    if (HEIGHT > (n) && height == (n))                                                                                 \
        multiply_packed(layout, n, p, x, ahead);                                                                       \
    else
    IF_HEIGHT(1) IF_HEIGHT(2) IF_HEIGHT(3) IF_HEIGHT(4) IF_HEIGHT(5) multiply_packed(layout, HEIGHT, p, x, ahead);
}

/* Blocks of one unit run a tenth faster when their size is a constant. */
INLINE void multiply_packed_kind(layout_kind kind, int height, const pair_work *p, tile_rows x, lookahead ahead) {
    const weight_layout layout = p->job->s->layout, smallest = {kind, UNIT, OP_F16};
    if ((kind == LAYOUT_INT8 || kind == LAYOUT_INT4) && layout_equal(layout, smallest))
        multiply_any_height(smallest, height, p, x, ahead);
    else
        multiply_any_height((weight_layout){kind, layout.group, layout.scale_type}, height, p, x, ahead);
}

static void multiply_packed_rows(pair_work *p) {
    const matmul_job *job = p->job;
    const segment *s = job->s;
    lookahead ahead = {job->lead, job->pace};
    for (int i = 0, row = 0; i < job->n_tiles; i++, ahead.start += job->tile_share) {
        int height = job->least_height + (i < job->n_taller);
#define MULTIPLY_PACKED(kind) multiply_packed_kind(kind, height, p, rows_from(p, row, 0), ahead)
        FOR_INTEGER_KIND(s->layout.kind, MULTIPLY_PACKED)
        store_outputs(p, row, row + height);
        row += height;
    }
}

/* ---- Decoded weights ---- */

/* The groups of the two strips alternate. There is room for groups of half a unit. */
typedef struct {
    int first_column, n_columns;
    vec groups[STRETCH / UNIT * PAIR * (UNIT_STEPS + 2 * sizeof(group_scales) / sizeof(vec))];
} stretch;

/* Decodes n_columns of a strip, and returns the block after them. */
SPECIALISED const char *decode_strip(layout_kind kind, weight_layout layout, const char *block, int n_columns,
                                     char *to) {
    const block_map map = map_block(kind, layout);
    const coding c = coding_of(kind);
    for (; n_columns; n_columns -= map.n_units * UNIT, block += map.bytes) {
        group_scales shared = decode_block(&map, block);
        for (size_t u = 0; u < (size_t)map.n_units; u++) {
            const char *unit = block + map.codes + u * c.bits * sizeof(vec);
            UNROLLED for (int first = 0; first < UNIT_STEPS; first += c.group_steps) {
                *(group_scales *)to = decode_group(&map, block, shared, (u * UNIT_STEPS + first) / c.group_steps);
                UNROLLED for (int i = 0; i < c.group_steps; i++) {
                    vec_store(to + sizeof(group_scales) + i * sizeof(vec), (vec)decode_step(c, unit, first + i));
                }
                to += PAIR * decoded_group_bytes(c);
            }
        }
    }
    return block;
}

static void decode_stretch(pair_work *p, stretch *to) {
    const weight_layout layout = p->job->s->layout;
    for (int i = 0; i < PAIR; i++) {
        char *groups = (char *)to->groups + i * decoded_group_bytes(coding_of(layout.kind));
#define DECODE_STRIP(kind) p->weights[i] = decode_strip(kind, layout, p->weights[i], to->n_columns, groups)
        FOR_INTEGER_KIND(layout.kind, DECODE_STRIP)
    }
}

SPECIALISED void multiply_decoded(coding c, int height, const stretch *w, tile_rows x) {
    const tile_shape t = {c, height, true};
    const char *left = (const char *)w->groups;
    for (int n = w->n_columns; n; n -= c.group_steps * STEP, x.records += record_bytes(c)) {
        const char *right = left + decoded_group_bytes(c);
        tile_sums products;
        multiply_group(t, x, (const char *[]){left + sizeof(group_scales), right + sizeof(group_scales)}, 0, &products);
        add_products(t, x, (group_scales[]){*(const group_scales *)left, *(const group_scales *)right}, &products);
        left = right + decoded_group_bytes(c);
    }
}

/* A tile's outputs are stored as soon as they are whole, so that their cache misses overlap the next tile. */
INLINE void multiply_stretch(coding c, pair_work *p, const stretch *w) {
    const segment *s = p->job->s;
    int n_tiles = p->job->n_tiles;
    size_t record_offset = w->first_column / (c.group_steps * STEP) * record_bytes(c);
    size_t ahead = 0, share = DIV_UP(s->pack_bytes * STRETCH, (size_t)s->k * n_tiles);
    for (int i = 0, row = 0; i < n_tiles; i++) {
        for (; ahead < (i + 1) * share; ahead += CACHE_LINE)
            for (int j = 0; j < PAIR; j++) prefetch(p->weights[j] + ahead);
        tile_rows x = rows_from(p, row, record_offset);
        int height = p->job->least_height + (i < p->job->n_taller);
        if (height == DECODED_HEIGHT)
            multiply_decoded(c, DECODED_HEIGHT, w, x);
        else if (height == DECODED_HEIGHT - 1 || DECODED_HEIGHT == 2)
            multiply_decoded(c, DECODED_HEIGHT - 1, w, x);
        else
            multiply_decoded(c, DECODED_HEIGHT - 2, w, x);
        if (w->first_column + w->n_columns == s->k) store_outputs(p, row, row + height);
        row += height;
    }
}

static void multiply_decoded_rows(pair_work *p) {
    const segment *s = p->job->s;
    const coding c = coding_of(s->layout.kind);
    memset(p->totals, 0, p->job->out.n_rows * sizeof *p->totals);
    stretch w;
    for (w.first_column = 0; w.first_column < s->k; w.first_column += STRETCH) {
        w.n_columns = MIN(STRETCH, s->k - w.first_column);
        decode_stretch(p, &w);
        if (w.first_column + w.n_columns == s->k)
            for (int i = 0; i < PAIR; i++) p->weights[i] += p->to_next - (ptrdiff_t)s->pack_bytes;
        /* Decoded weights have one of four codings, so four kernels serve all the layouts. */
        if (!INT6_IS_COMPACT && s->layout.kind == LAYOUT_INT6_K)
            multiply_stretch(coding_of(LAYOUT_INT6_K), p, &w);
        else if (s->layout.kind == LAYOUT_NVFP4)
            multiply_stretch(coding_of(LAYOUT_NVFP4), p, &w);
        else if (group_chains(c) > 1)
            multiply_stretch(coding_of(LAYOUT_INT8), p, &w);
        else
            multiply_stretch(coding_of(LAYOUT_INT4), p, &w);
    }
}

static void multiply_compact_rows(pair_work *p) {
    compact_multiply(p->job->s, p->weights, p->to_next, rows_from(p, 0, 0), p->job->out.n_rows);
    store_outputs(p, 0, p->job->out.n_rows);
}

/* Decoding beforehand pays only when enough rows share it. On a Zen 3 that takes more than three tiles, or six for
 * 8-bit codes, which need no unpacking. Narrower vectors have not been timed. */
static bool is_packed(const segment *s, int n_rows) {
    int most_tiles = LANES < 8 ? 2 : s->layout.kind == LAYOUT_INT8 ? 6 : 3;
    return MANY_REGISTERS || n_rows <= most_tiles * HEIGHT;
}

/* Multiplies one task's share of the pairs. With an odd number of strips, the last is paired with itself. */
static void multiply_pairs(const void *context, int task, int thread) {
    (void)thread;
    const matmul_job *job = context;
    const segment *s = job->s;
    pair_work p;
    p.job = job;
    int end = part_start(task + 1, job->n_pairs, job->n_tasks);
    for (int i = part_start(task, job->n_pairs, job->n_tasks); i < end; i++) {
        p.strips[0] = i * job->pair_step;
        p.strips[1] = p.strips[0] + (p.strips[0] + job->gap < s->n_packs ? job->gap : 0);
        for (int j = 0; j < PAIR; j++) {
            if (s->shortlisted) p.strips[j] = s->shortlisted[p.strips[j]];
            p.weights[j] = s->packs + p.strips[j] * s->pack_bytes;
            if (s->row_scales) prefetch_near(s->row_scales + (size_t)p.strips[j] * LANES);
        }
        bool jumps = job->next && i == job->n_pairs - 1;
        p.to_next = jumps ? job->next - p.weights[0] : (ptrdiff_t)(job->pair_step * s->pack_bytes);
        if (is_compact(s->layout.kind))
            multiply_compact_rows(&p);
        else
            (is_packed(s, job->out.n_rows) ? multiply_packed_rows : multiply_decoded_rows)(&p);
    }
}

static matmul_job job_for(const segment *s, const char *quantised, outputs out) {
    int n_tiles = DIV_UP(out.n_rows, is_packed(s, out.n_rows) ? HEIGHT : DECODED_HEIGHT);
    return (matmul_job){.s = s,
                        .rows = quantised,
                        .row_bytes = strips_row_bytes(s),
                        .out = out,
                        .n_tiles = n_tiles,
                        .least_height = out.n_rows / n_tiles,
                        .n_taller = out.n_rows % n_tiles,
                        .lead = n_tiles > 1 ? s->pack_bytes : MIN(LEAD_BYTES, s->pack_bytes),
                        .tile_share = s->pack_bytes / n_tiles,
                        .pace = DIV_UP(s->pack_bytes * UNIT / s->k, n_tiles),
                        .n_pairs = DIV_UP(s->n_packs, PAIR),
                        .pair_step = 1,
                        .gap = DIV_UP(s->n_packs, PAIR)};
}

void strips_multiply(const cpu_device *cpu, const segment *s, outputs out) {
    matmul_job job = job_for(s, cpu->scratch, out);
    if (!s->swiglu && !is_packed(s, out.n_rows)) job.pair_step = PAIR, job.gap = 1;
    int64_t n_products = (int64_t)s->n_packs * LANES * s->k * MAX(out.n_rows, HEIGHT);
    job.n_tasks = (int)MIN(job.n_pairs, MAX(n_products / TASK_PRODUCTS, cpu->n_threads * TASKS_PER_THREAD));
    pool_run(cpu->pool, multiply_pairs, &job, job.n_tasks);
}

void strips_multiply_part(const segment *s, const char *quantised, outputs out, segment_part part) {
    matmul_job job = job_for(s, quantised, out);
    job.next = part.next;
    job.n_tasks = part.n_parts;
    multiply_pairs(&job, part.index, 0);
}
