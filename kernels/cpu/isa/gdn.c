/* Gated DeltaNet in its recurrent form.
 *
 * A task takes one key head of one sequence, with the value heads that share it, through all the step's rows. The
 * columns of S do not interact, so S is stored as strips, [v_dim / STRIP][k_dim][STRIP], and a strip stays in the
 * first-level cache for a chunk of rows. S is read from the old state's pages and written straight to the new one's.
 *
 * Order of addition: the convolution adds its taps oldest first, and norms use sum_of_squares. S'k and S'q are each
 * two chains, over the even and over the odd elements of the key, which are added at the end. */
#include "kernels/cpu/isa/device.h"
#include "kernels/cpu/isa/tile.h"

enum { STRIP = OP_ALIGN, STRIP_VECS = STRIP / LANES, CHUNK = 32, HISTORY = OP_CONV_TAPS - 1 };

typedef struct {
    const cpu_device *cpu;
    const op_shape *shape;
    const op_gdn_layer *layer;
    const op_batch *batch;
    const float *x;
    float *y;
} gdn_job;

/* A run of convolution channels, by its place in a row of x and in a task's own rows. */
typedef struct {
    int start, local, n;
} channel_run;

typedef struct {
    const gdn_job *job;
    int key_head, n_heads; /* And how many value heads use it. */
    int width;             /* Of its q, k and v channels together. */
    float *inputs;         /* [HISTORY + CHUNK][width] */
    float *qkv;            /* [CHUNK][width]. A strip's outputs replace its v. */
    float *unsaved;        /* [n_heads] S, for rows after the last save. */
    int state;             /* The page list that holds S now; OP_NONE for zeros; or UNSAVED. */
} gdn_task;

enum { UNSAVED = OP_NONE - 1 };

static int task_width(const op_gdn_shape *g) { return 2 * g->k_dim + g->v_heads / g->k_heads * g->v_dim; }

scratch_size cpu_gdn_scratch(const op_shape *shape) {
    const op_gdn_shape *g = &shape->gdn;
    if (!g->k_heads) return (scratch_size){0};
    size_t rows_bytes = sizeof(float) * (HISTORY + 2 * CHUNK) * task_width(g);
    return (scratch_size){.thread_bytes = rows_bytes + g->v_heads / g->k_heads * op_state_head_bytes(g)};
}

/* ---- The convolution ---- */

static int value_head(const gdn_task *t, int i) { return op_value_head(&t->job->shape->gdn, t->key_head, i); }

/* The task's channels are 2 + n_heads runs: q, k, and each value head. */
static channel_run run_at(const gdn_task *t, int r) {
    const op_gdn_shape *g = &t->job->shape->gdn;
    if (r < 2) return (channel_run){(r * g->k_heads + t->key_head) * g->k_dim, r * g->k_dim, g->k_dim};
    int start = 2 * g->k_heads * g->k_dim + value_head(t, r - 2) * g->v_dim;
    return (channel_run){start, 2 * g->k_dim + (r - 2) * g->v_dim, g->v_dim};
}

typedef enum { LOAD, SAVE } direction;

static void move_history(const gdn_task *t, int state, direction way) {
    const gdn_job *job = t->job;
    for (int tap = 0; tap < HISTORY; tap++) {
        for (int r = 0; r < 2 + t->n_heads; r++) {
            channel_run run = run_at(t, r);
            for (int i = 0; i < run.n; i += OP_ALIGN) {
                float *paged = host_state_conv(job->shape, job->batch, state, job->layer->index, tap, run.start + i);
                float *ours = t->inputs + tap * t->width + run.local + i;
                memcpy(way == SAVE ? paged : ours, way == SAVE ? ours : paged, sizeof(float) * OP_ALIGN);
            }
        }
    }
}

static void convolve_row(const gdn_task *t, int row) {
    const op_gdn_shape *g = &t->job->shape->gdn;
    int channels = op_conv_channels(g), width = t->width;
    float *out = t->qkv + row * width;
    for (int r = 0; r < 2 + t->n_heads; r++) {
        channel_run run = run_at(t, r);
        const float *taps = t->job->layer->conv + run.start, *in = t->inputs + row * width + run.local;
        float *to = out + run.local;
        for (int i = 0, n = run.n; i < n; i += LANES) {
            vec sum = {0};
            UNROLLED for (int tap = 0; tap < OP_CONV_TAPS; tap++) sum =
                vec_fma(vec_load(taps + tap * channels + i), vec_load(in + tap * width + i), sum);
            vec_store(to + i, vec_silu(sum));
        }
    }
    float *q = out, *k = out + g->k_dim;
    scale_floats(q, g->k_dim, 1 / sqrtf((sum_of_squares(q, g->k_dim) + 1e-6f) * (float)g->k_dim));
    scale_floats(k, g->k_dim, 1 / sqrtf(sum_of_squares(k, g->k_dim) + 1e-6f));
}

static void convolve(const gdn_task *t, const float *x, int n_rows) {
    size_t x_width = op_gdn_width(&t->job->shape->gdn);
    for (int r = 0; r < 2 + t->n_heads; r++) {
        channel_run run = run_at(t, r);
        for (int row = 0; row < n_rows; row++)
            memcpy(t->inputs + (HISTORY + row) * t->width + run.local, x + row * x_width + run.start,
                   sizeof(float) * run.n);
    }
    for (int row = 0; row < n_rows; row++) convolve_row(t, row);
    memmove(t->inputs, t->inputs + n_rows * t->width, sizeof(float) * HISTORY * t->width);
}

/* ---- The delta rule ---- */

typedef struct {
    vec chains[2][STRIP_VECS];
} strip_sum;

INLINE vec strip_total(const strip_sum *sum, int j) { return sum->chains[0][j] + sum->chains[1][j]; }

INLINE void strip_add(strip_sum *sum, int parity, int j, vec cell, vec factor) {
    sum->chains[parity][j] = vec_fma(cell, factor, sum->chains[parity][j]);
}

/* One row: delta = beta (v - alpha S'k); S = alpha S + k delta'; v = S'q. `recalled` is S'k, and the same pass makes
 * it for the next row. The last row has none, and prefetches the next strip in its place. */
INLINE void step_strip(float *to, const float *from, int k_dim, const float *q, const float *next_k, float *v,
                       float alpha, float beta, strip_sum *recalled) {
    const float *k = q + k_dim;
    vec delta[STRIP_VECS];
    UNROLLED for (int j = 0; j < STRIP_VECS; j++) delta[j] =
        beta * (vec_load(v + j * LANES) - alpha * strip_total(recalled, j));
    strip_sum out = {0};
    *recalled = (strip_sum){0};
    for (size_t pair = 0; pair < (size_t)k_dim; pair += 2) {
        UNROLLED for (int parity = 0; parity < 2; parity++) {
            size_t i = pair + parity;
            vec k_i = vec_splat(k[i]), q_i = vec_splat(q[i]), next_k_i = vec_splat(next_k ? next_k[i] : 0);
            if (!next_k) prefetch(from + (k_dim + i) * STRIP);
            UNROLLED for (int j = 0; j < STRIP_VECS; j++) {
                vec cell = vec_fma(k_i, delta[j], vec_load(from + i * STRIP + j * LANES) * alpha);
                vec_store(to + i * STRIP + j * LANES, cell);
                strip_add(&out, parity, j, cell, q_i);
                if (next_k) strip_add(recalled, parity, j, cell, next_k_i);
            }
        }
    }
    UNROLLED for (int j = 0; j < STRIP_VECS; j++) vec_store(v + j * LANES, strip_total(&out, j));
}

typedef struct {
    float alpha[CHUNK], beta[CHUNK];
} gates;

static void run_strip(const gdn_task *t, float *to, const float *from, float *v, const gates *gate, int n_rows) {
    int k_dim = t->job->shape->gdn.k_dim, width = t->width, last = n_rows - 1;
    const float *q = t->qkv;
    strip_sum recalled = {0};
    for (size_t i = 0; i < (size_t)k_dim; i += 2)
        UNROLLED for (int parity = 0; parity < 2; parity++) UNROLLED for (int j = 0; j < STRIP_VECS; j++) strip_add(
            &recalled, parity, j, vec_load(from + (i + parity) * STRIP + j * LANES), vec_splat(q[k_dim + i + parity]));
    for (int row = 0; row < last; row++, q += width, v += width, from = to)
        step_strip(to, from, k_dim, q, q + width + k_dim, v, gate->alpha[row], gate->beta[row], &recalled);
    step_strip(to, from, k_dim, q, NULL, v, gate->alpha[last], gate->beta[last], &recalled);
}

/* In double, C libraries agree on the FP32 bits. */
static void compute_gates(const gdn_job *job, gates *gate, const float *x, int head, int n_rows) {
    const op_gdn_shape *g = &job->shape->gdn;
    const float *b = x + op_conv_channels(g) + g->v_heads * g->v_dim + head;
    for (int row = 0; row < n_rows; row++, b += op_gdn_width(g)) {
        double a = (double)b[g->v_heads] + job->layer->dt_bias[head];
        gate->alpha[row] = (float)exp(job->layer->decay[head] * (MAX(a, 0) + log(1 + exp(-fabs(a)))));
        gate->beta[row] = (float)(1 / (1 + exp(-(double)*b)));
    }
}

/* y = norm(o) * silu(z) */
static void write_outputs(const gdn_task *t, float *o, size_t first_row, int n_rows, int head) {
    const gdn_job *job = t->job;
    const op_gdn_shape *g = &job->shape->gdn;
    for (size_t row = first_row; row < first_row + n_rows; row++, o += t->width) {
        const float *z = job->x + row * op_gdn_width(g) + op_conv_channels(g) + head * g->v_dim;
        float *y = job->y + (row * g->v_heads + head) * g->v_dim;
        rms_norm(o, o, job->layer->norm, g->v_dim, job->shape->eps);
        for (int j = 0, n = g->v_dim; j < n; j += LANES) vec_store(y + j, vec_load(o + j) * vec_silu(vec_load(z + j)));
    }
}

/* ---- A task ---- */

static float *head_state(const gdn_task *t, int state, int i) {
    const gdn_job *job = t->job;
    if (state == UNSAVED) return t->unsaved + i * job->shape->gdn.k_dim * job->shape->gdn.v_dim;
    return host_state_head(job->shape, job->batch, state, job->layer->index, value_head(t, i));
}

static void run_chunk(gdn_task *t, int first_row, int n_rows, int next_state) {
    const op_gdn_shape *g = &t->job->shape->gdn;
    const float *x = t->job->x + (size_t)first_row * op_gdn_width(g);
    convolve(t, x, n_rows);
    for (int i = 0; i < t->n_heads; i++) {
        float *to = head_state(t, next_state, i), *v = t->qkv + 2 * g->k_dim + i * g->v_dim;
        const float *from = t->state == OP_NONE ? memset(to, 0, op_state_head_bytes(g)) : head_state(t, t->state, i);
        gates gate;
        compute_gates(t->job, &gate, x, value_head(t, i), n_rows);
        for (int j = 0; j < g->v_dim; j += STRIP)
            run_strip(t, to + j * g->k_dim, from + j * g->k_dim, v + j, &gate, n_rows);
        write_outputs(t, v, first_row, n_rows, value_head(t, i));
    }
    t->state = next_state;
}

/* Runs rows [first_row, end_row), of which there may be none, and leaves the state in next_state. */
static void advance(gdn_task *t, int first_row, int end_row, int next_state) {
    for (int row = first_row; row < end_row; row += CHUNK) run_chunk(t, row, MIN(CHUNK, end_row - row), next_state);
    if (next_state == UNSAVED) return;
    for (int i = 0; t->state != next_state && i < t->n_heads; i++)
        memmove(head_state(t, next_state, i), head_state(t, t->state, i), op_state_head_bytes(&t->job->shape->gdn));
    move_history(t, next_state, SAVE);
}

static void run_task(const void *context, int index, int thread) {
    const gdn_job *job = context;
    const op_gdn_shape *g = &job->shape->gdn;
    const op_seq *seq = &job->batch->seqs[index / g->k_heads];
    if (!seq->n_rows) return;
    gdn_task t = {.job = job,
                  .key_head = index % g->k_heads,
                  .n_heads = g->v_heads / g->k_heads,
                  .width = task_width(g),
                  .inputs = thread_scratch(job->cpu, thread),
                  .state = seq->state};
    t.qkv = t.inputs + (HISTORY + CHUNK) * t.width;
    t.unsaved = t.qkv + CHUNK * t.width;
    if (seq->state == OP_NONE)
        memset(t.inputs, 0, sizeof(float) * HISTORY * t.width);
    else
        move_history(&t, seq->state, LOAD);

    int row = seq->first_row;
    for (const op_save *save = seq->saves; save < seq->saves + seq->n_saves; save++) {
        advance(&t, row, seq->first_row + save->n_rows, save->state);
        row = seq->first_row + save->n_rows;
    }
    advance(&t, row, seq->first_row + seq->n_rows, UNSAVED);
}

void cpu_gdn(op_device *dev, op_act *y, const op_act *x, const op_gdn_layer *layer, const op_batch *batch) {
    gdn_job job = {(cpu_device *)dev, host_shape(dev), layer, batch, x, y};
    pool_run(job.cpu->pool, run_task, &job, batch->n_seqs * job.shape->gdn.k_heads);
}
