#include "worker/runner.h"

#include "common/util.h"
#include "worker/forward.h"
#include "worker/submission.h"

#include <string.h>

_Static_assert(SCHED_MAX_SNAPSHOTS + 1 <= OP_MAX_SAVES, "a step saves its snapshots and its own state");
_Static_assert((int)SCHED_NO_TOKEN == (int)OP_NONE, "results go to the scheduler as they are");

/* A graph serves steps of up to n_seqs sequences with one sampled row each. */
typedef struct {
    int n_seqs, id;
} graph;

/* The arrays that describe a step lie end to end, so that one copy uploads them. Where each begins depends on the
 * padded counts alone, which lets a graph keep its pointers. */
typedef struct {
    op_sample *samples;
    op_seq *seqs;
    uint32_t *tokens;
    int32_t *row_seq;
    uint32_t *pages;
} step_arrays;

struct runner {
    const device *dev;
    const weights *w;
    op_shape shape;
    uint32_t state_pages;
    activations acts;
    op_batch batch;
    char *arrays, *pool;
    op_bias *biases;
    struct { /* The host's side of each copy. */
        char *arrays;
        op_bias *biases;
        uint16_t *seen;
        op_result *results;
    } host;
    VEC(graph) graphs;
};

/* ---- Memory ---- */

/* Carves buffers out of one block, or with no block only adds up their sizes. */
typedef struct {
    char *block;
    size_t n_bytes;
} carver;

static void *carve(carver *c, size_t n, size_t size) {
    void *at = c->block ? c->block + c->n_bytes : NULL;
    c->n_bytes += ROUND_UP(n * size, 256);
    return at;
}

static step_arrays carve_arrays(carver *c, int n_rows, int n_seqs, int n_samples) {
    step_arrays a;
    a.samples = carve(c, n_samples, sizeof *a.samples);
    a.seqs = carve(c, n_seqs, sizeof *a.seqs);
    a.tokens = carve(c, n_rows, sizeof *a.tokens);
    a.row_seq = carve(c, n_rows, sizeof *a.row_seq);
    a.pages = carve(c, 0, sizeof *a.pages);
    return a;
}

static void carve_buffers(runner *r, carver *on_device, carver *on_host) {
    const op_shape *s = &r->shape;
    size_t act = op_type_bytes(r->dev->info.act_type), rows = s->max_rows, samples = s->max_samples;
    int projected = MAX(s->intermediate, MAX(op_attention_width(&s->attention), op_gdn_width(&s->gdn)));
    int mixed = MAX(s->attention.n_heads * s->attention.head_dim, s->gdn.v_heads * s->gdn.v_dim);
    r->acts.residual = carve(on_device, rows * s->hidden, sizeof(float));
    r->acts.normed = carve(on_device, rows * s->hidden, act);
    r->acts.projected = carve(on_device, rows * projected, act);
    r->acts.mixed = carve(on_device, rows * mixed, act);
    r->acts.delta = carve(on_device, rows * s->hidden, act);
    r->acts.sampled = carve(on_device, samples * s->hidden, act);
    r->acts.logits = carve(on_device, samples * op_aligned(s->n_vocab), sizeof(float));

    carver largest = {0};
    carve_arrays(&largest, s->max_rows, s->max_seqs, s->max_samples);
    size_t seq_pages = DIV_UP(s->max_positions, OP_PAGE_TOKENS) + (1 + OP_MAX_SAVES) * (size_t)r->state_pages;
    carve(&largest, s->max_seqs * seq_pages, sizeof(kv_page));
    r->arrays = carve(on_device, largest.n_bytes, 1);
    r->host.arrays = carve(on_host, largest.n_bytes, 1);
    r->batch.biases = r->biases = carve(on_device, samples * SUBMISSION_MAX_BIASES, sizeof(op_bias));
    r->host.biases = carve(on_host, samples * SUBMISSION_MAX_BIASES, sizeof(op_bias));
    r->batch.seen = carve(on_device, (size_t)s->max_seqs * s->n_vocab, sizeof(uint16_t));
    r->host.seen = carve(on_host, s->n_vocab, sizeof(uint16_t));
    r->batch.results = carve(on_device, samples, sizeof(op_result));
    r->host.results = carve(on_host, samples, sizeof(op_result));
}

uint64_t runner_bytes(const device *dev, const op_shape *shape, uint32_t state_pages) {
    carver on_device = {0}, on_host = {0};
    carve_buffers(&(runner){.dev = dev, .shape = *shape, .state_pages = state_pages}, &on_device, &on_host);
    return on_device.n_bytes + (dev->info.host_memory ? on_host.n_bytes : 0);
}

static bool allocate(runner *r, uint32_t n_pages, errmsg *err) {
    const op_backend *ops = r->dev->ops;
    carver on_device = {0}, on_host = {0};
    carve_buffers(r, &on_device, &on_host);
    if (!(on_device.block = ops->alloc(r->dev->handle, on_device.n_bytes, err))) return false;
    if (!(on_host.block = ops->alloc_host(r->dev->handle, on_host.n_bytes, err))) return false;
    on_device.n_bytes = on_host.n_bytes = 0;
    carve_buffers(r, &on_device, &on_host);
    r->batch.pool = r->pool = ops->alloc(r->dev->handle, n_pages * r->shape.page_bytes, err);
    return r->pool;
}

/* ---- Graphs ---- */

static void set_counts(runner *r, int n_rows, int n_seqs, int n_samples, int max_seq_rows) {
    step_arrays a = carve_arrays(&(carver){.block = r->arrays}, n_rows, n_seqs, n_samples);
    op_batch *b = &r->batch;
    b->n_rows = n_rows, b->n_seqs = n_seqs, b->n_samples = n_samples, b->max_seq_rows = max_seq_rows;
    b->samples = a.samples, b->seqs = a.seqs, b->tokens = a.tokens, b->row_seq = a.row_seq, b->pages = a.pages;
}

static void queue_step(void *context) {
    runner *r = context;
    forward(r->dev, r->w, &r->acts, &r->batch);
    if (r->batch.n_samples)
        r->dev->ops->download(r->dev->handle, r->host.results, r->batch.results,
                              r->batch.n_samples * sizeof(op_result));
}

static bool capture_graphs(runner *r, errmsg *err) {
    for (int n = 0; n < r->shape.max_seqs;) {
        n = MIN(r->shape.max_seqs, n < 8 ? MAX(1, 2 * n) : ROUND_UP(n + n / 4, 8));
        set_counts(r, n, n, n, 1);
        int id = r->dev->ops->capture(r->dev->handle, queue_step, r, err);
        if (id == OP_NONE) return false;
        vec_push(&r->graphs, (graph){n, id});
    }
    return true;
}

static const graph *find_graph(const runner *r, const sched_batch *plan) {
    for (size_t i = 0; plan->n_rows == plan->n_items && i < r->graphs.n; i++)
        if (r->graphs.at[i].n_seqs >= (int)plan->n_items) return &r->graphs.at[i];
    return NULL;
}

runner *runner_new(const device *dev, const weights *w, const op_shape *shape, const sched_config *pool, errmsg *err) {
    runner *r = mem_zalloc(1, sizeof *r);
    *r = (runner){.dev = dev, .w = w, .shape = *shape, .state_pages = pool->state_pages};
    if (allocate(r, pool->n_pages, err) && (!dev->info.graphs || capture_graphs(r, err))) return r;
    runner_free(r);
    return NULL;
}

void runner_free(runner *r) {
    if (r) free(r->graphs.at);
    free(r);
}

/* ---- One step ---- */

typedef struct {
    step_arrays arrays;
    int32_t n_rows, n_seqs, n_samples, n_pages, n_biases;
} step_writer;

static int32_t write_pages(step_writer *out, const kv_page *pages, size_t n) {
    int32_t first = out->n_pages;
    if (n) memcpy(out->arrays.pages + first, pages, n * sizeof *pages);
    out->n_pages += (int32_t)n;
    return first;
}

static void write_states(step_writer *out, op_seq *seq, const sched_batch *plan, const sched_item *item) {
    const id_vec *own = &item->request->state;
    for (uint32_t i = 0; i < item->n_snapshots; i++) {
        const sched_snapshot *snapshot = &item->snapshots[i];
        int32_t pages = write_pages(out, plan->snapshot_pages.at + snapshot->state, own->n);
        seq->saves[seq->n_saves++] = (op_save){(int32_t)snapshot->n_rows, pages};
    }
    int32_t own_pages = write_pages(out, own->at, own->n);
    seq->saves[seq->n_saves++] = (op_save){seq->n_rows, own_pages};
    if (item->state_in) seq->state = item->state_in == own->at ? own_pages : write_pages(out, item->state_in, own->n);
}

static void write_item(runner *r, step_writer *out, const sched_batch *plan, const sched_item *item) {
    const sched_request *request = item->request;
    op_seq *seq = &out->arrays.seqs[out->n_seqs];
    *seq = (op_seq){.first_row = out->n_rows, .n_rows = (int32_t)item->n_rows, .position = (int32_t)item->position};
    seq->kv = write_pages(out, request->pages.at, request->pages.n);
    seq->state = OP_NONE;
    if (r->state_pages) write_states(out, seq, plan, item);
    for (uint32_t i = 0; i < item->n_rows; i++) {
        out->arrays.tokens[out->n_rows] = request->tokens.at[item->position + i];
        out->arrays.row_seq[out->n_rows++] = out->n_seqs;
    }
    out->n_seqs++;
    if (!item->samples) return;
    op_sample *sample = &out->arrays.samples[out->n_samples++];
    *sample = submission_next_sample(submission_of(item->request), r->host.biases, &out->n_biases);
    sample->row = out->n_rows - 1;
}

static void upload_plan(runner *r, const sched_batch *plan) {
    const op_batch *b = &r->batch;
    carver used = {.block = r->host.arrays};
    step_writer out = {.arrays = carve_arrays(&used, b->n_rows, b->n_seqs, b->n_samples)};
    for (uint32_t i = 0; i < plan->n_items; i++) write_item(r, &out, plan, &plan->items[i]);
    for (int i = out.n_rows; i < b->n_rows; i++) out.arrays.tokens[i] = 0, out.arrays.row_seq[i] = OP_NONE;
    for (int i = out.n_seqs; i < b->n_seqs; i++) out.arrays.seqs[i] = (op_seq){0};
    for (int i = out.n_samples; i < b->n_samples; i++) out.arrays.samples[i] = (op_sample){.row = OP_NONE};

    r->dev->ops->upload(r->dev->handle, r->arrays, r->host.arrays, used.n_bytes + out.n_pages * sizeof(kv_page));
    if (out.n_biases) r->dev->ops->upload(r->dev->handle, r->biases, r->host.biases, out.n_biases * sizeof(op_bias));
}

/* Readies the device for a request's first step since it was admitted. */
static bool set_up(runner *r, const sched_item *item, errmsg *err) {
    const op_backend *ops = r->dev->ops;
    size_t page = r->shape.page_bytes, n_vocab = r->shape.n_vocab;
    if (item->copies) ops->copy(r->dev->handle, r->pool + item->copy_to * page, r->pool + item->copy_from * page, page);

    const submission *s = submission_of(item->request);
    if (!submission_has_penalties(s)) return true;
    memset(r->host.seen, 0, n_vocab * sizeof *r->host.seen);
    submission_count_tokens(s, r->host.seen);
    ops->upload(r->dev->handle, r->batch.seen + s->request.slot * n_vocab, r->host.seen,
                n_vocab * sizeof *r->host.seen);
    return ops->wait(r->dev->handle, err);
}

const op_result *runner_step(runner *r, const sched_batch *plan, errmsg *err) {
    int n_samples = 0, max_seq_rows = 0;
    for (const sched_item *item = plan->items; item < plan->items + plan->n_items; item++) {
        if (item->fresh && !set_up(r, item, err)) return NULL;
        n_samples += item->samples;
        max_seq_rows = MAX(max_seq_rows, (int)item->n_rows);
    }
    const graph *g = find_graph(r, plan);
    if (g)
        set_counts(r, g->n_seqs, g->n_seqs, g->n_seqs, 1);
    else
        set_counts(r, (int)plan->n_rows, (int)plan->n_items, n_samples, max_seq_rows);
    upload_plan(r, plan);
    if (g)
        r->dev->ops->replay(r->dev->handle, g->id);
    else
        queue_step(r);
    return r->dev->ops->wait(r->dev->handle, err) ? r->host.results : NULL;
}

bool runner_read_logits(runner *r, int result, float *logits, errmsg *err) {
    const float *row = r->acts.logits + (size_t)result * op_aligned(r->shape.n_vocab);
    r->dev->ops->download(r->dev->handle, logits, row, r->shape.n_vocab * sizeof *logits);
    return r->dev->ops->wait(r->dev->handle, err);
}
