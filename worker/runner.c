#include "worker/runner.h"

#include "common/util.h"
#include "worker/step_writer.h"
#include "worker/submission.h"

#include <string.h>

/* The padded counts of a round, which are all that its launches depend on. */
typedef struct {
    int n_seqs, n_rows, n_samples, max_seq_rows, n_replay_rows;
    int depth;
} round_shape;

typedef struct {
    round_shape shape;
    int id;
} graph;

struct runner {
    const device *dev;
    const weights *w;
    const budget *budget;
    char *pool;
    buffers buffers;
    VEC(graph) graphs; /* By rising sequences, then depth. */

    /* The round being queued. */
    op_batch batch;
    op_chain chain;
    step_arrays host;
    int depth;
};

/* ---- A round ---- */

static void set_shape(runner *r, round_shape s) {
    op_batch *b = &r->batch;
    *b = (op_batch){.n_rows = s.n_rows, .n_seqs = s.n_seqs, .n_samples = s.n_samples};
    step_arrays a = buffers_arrays(&r->buffers.device, b);
    b->max_seq_rows = s.max_seq_rows;
    b->n_replay_rows = s.n_replay_rows;
    b->tokens = a.tokens;
    b->row_seq = a.row_seq;
    b->seqs = a.seqs;
    b->pages = a.pages;
    b->samples = a.samples;
    b->biases = r->buffers.device.biases;
    b->masks = r->buffers.device.masks;
    b->seen = r->buffers.device.seen;
    b->results = a.results;
    b->outcomes = a.outcomes;
    b->pool = r->pool;
    r->chain = r->buffers.chain;
    r->chain.next_tokens = a.next_tokens;
    r->host = buffers_arrays(&r->buffers.host, b);
    r->depth = s.depth;
}

static void queue_read_back(const runner *r) {
    size_t n_bytes = (size_t)((char *)(r->host.results + r->batch.n_samples) - r->buffers.host.answers);
    if (r->batch.n_samples)
        r->dev->ops->download(r->dev->handle, r->buffers.host.answers, r->buffers.device.answers, n_bytes);
}

static void queue_round(void *context) {
    const runner *r = context;
    forward(r->dev, r->w, &r->buffers.acts, &r->batch, &r->chain);
    for (int pass = 0; pass < r->depth; pass++)
        forward_draft(r->dev, r->w, &r->buffers.acts, &r->batch, &r->chain, pass);
    queue_read_back(r);
}

/* Drafts one pass at a time, for as long as the caller finds it worth while. */
static bool draft_watched(runner *r, const draft_orders *orders, errmsg *err) {
    do {
        forward_draft(r->dev, r->w, &r->buffers.acts, &r->batch, &r->chain, r->depth++);
        queue_read_back(r);
        if (!r->dev->ops->wait(r->dev->handle, err)) return false;
    } while (r->depth < orders->depth && orders->go_on(orders->context, r->host.outcomes));
    return true;
}

/* ---- Graphs, for rounds in which every sequence decodes ---- */

/* `level` is the drafts for each sequence that a graph has rows for, and the head's depth in it. Rows are nearly free
 * at these sizes, so any graph with drafts also has room for one long copy. */
static bool capture(runner *r, int n_seqs, int level, errmsg *err) {
    const op_shape *limits = &r->budget->shape;
    int most_drafts = MIN(limits->max_draft_rows, OP_MAX_DRAFTS * n_seqs);
    int n_drafts = level ? MIN(most_drafts, MAX(level * n_seqs, OP_MAX_DRAFTS)) : 0;
    int n_rows = MIN(limits->max_rows, n_seqs + n_drafts), depth = r->w->has_mtp ? level : 0;
    round_shape shape = {n_seqs, n_rows, n_rows, level ? 1 + OP_MAX_DRAFTS : 1, most_drafts, depth};
    set_shape(r, shape);
    int id = r->dev->ops->capture(r->dev->handle, queue_round, r, err);
    vec_push(&r->graphs, (graph){shape, id});
    return id != OP_NONE;
}

static bool capture_graphs(runner *r, errmsg *err) {
    static const int adaptive_levels[] = {1, 2, 3, 5, OP_MAX_CHAIN};
    const op_shape *limits = &r->budget->shape;
    int fixed = r->budget->fixed_depth;
    for (int n = 0; n < limits->max_seqs;) {
        int fewest = n + 1;
        n = MIN(limits->max_seqs, n < 8 ? MAX(1, 2 * n) : ROUND_UP(n + n / 4, 8));
        if (!capture(r, n, 0, err) || (fixed && !capture(r, n, fixed, err))) return false;
        for (size_t i = 0; !fixed && i < COUNT_OF(adaptive_levels); i++)
            if (fewest * adaptive_levels[i] <= limits->max_draft_rows && !capture(r, n, adaptive_levels[i], err))
                return false;
    }
    return true;
}

static const graph *find_graph(const runner *r, const sched_batch *plan, round_shape need) {
    if (plan->n_rows != plan->n_items + plan->n_draft_rows) return NULL;
    for (const graph *g = r->graphs.at; g && g < r->graphs.at + r->graphs.n; g++) {
        const round_shape *s = &g->shape;
        if (s->n_seqs >= need.n_seqs && s->n_rows >= need.n_rows && s->max_seq_rows >= need.max_seq_rows &&
            s->depth >= need.depth)
            return g;
    }
    return NULL;
}

/* ---- The runner ---- */

runner *runner_new(const device *dev, const weights *w, const budget *b, errmsg *err) {
    runner *r = mem_zalloc(1, sizeof *r);
    *r = (runner){.dev = dev, .w = w, .budget = b};
    if (buffers_allocate(&r->buffers, dev, &b->shape, &b->sched, b->n_gdn_layers, err) &&
        (r->pool = dev->ops->alloc(dev->handle, b->pool, err)) && (!dev->info.graphs || capture_graphs(r, err)))
        return r;
    runner_free(r);
    return NULL;
}

void runner_free(runner *r) {
    if (r) free(r->graphs.at);
    free(r);
}

/* Readies the device for a request's first step since it was admitted. */
static bool set_up(runner *r, const sched_item *item, errmsg *err) {
    const op_backend *ops = r->dev->ops;
    size_t page = r->budget->shape.page_bytes, n_vocab = r->budget->shape.n_vocab;
    if (item->copies) ops->copy(r->dev->handle, r->pool + item->copy_to * page, r->pool + item->copy_from * page, page);

    const submission *s = submission_of(item->request);
    if (!submission_has_penalties(s)) return true;
    uint16_t *seen = memset(r->buffers.host.seen, 0, n_vocab * sizeof *seen);
    submission_count_tokens(s, seen);
    ops->upload(r->dev->handle, r->buffers.device.seen + s->request.slot * n_vocab, seen, n_vocab * sizeof *seen);
    return ops->wait(r->dev->handle, err);
}

static round_shape shape_of(const sched_batch *plan, int depth) {
    round_shape s = {.n_seqs = (int)plan->n_items, .n_rows = (int)plan->n_rows, .depth = depth};
    for (const sched_item *item = plan->items; item < plan->items + plan->n_items; item++) {
        s.n_samples += (int)(item->n_scored + item->samples + item->n_drafts);
        s.max_seq_rows = MAX(s.max_seq_rows, (int)item->n_rows);
        s.n_replay_rows += (int)item->n_replay;
    }
    return s;
}

bool runner_step(runner *r, const sched_batch *plan, const draft_orders *orders, step_answers *answers, errmsg *err) {
    const op_backend *ops = r->dev->ops;
    for (const sched_item *item = plan->items; item < plan->items + plan->n_items; item++)
        if (item->fresh && !set_up(r, item, err)) return false;

    bool watched = orders->go_on && orders->depth;
    round_shape need = shape_of(plan, watched ? 0 : orders->depth);
    const graph *g = find_graph(r, plan, need);
    set_shape(r, g ? g->shape : need);
    const step_memory *from = &r->buffers.host, *to = &r->buffers.device;
    step_bytes n_bytes = step_write(from, &r->batch, plan, r->budget->shape.n_vocab);
    ops->upload(r->dev->handle, to->plan, from->plan, n_bytes.plan);
    if (n_bytes.biases) ops->upload(r->dev->handle, to->biases, from->biases, n_bytes.biases);
    if (n_bytes.masks) ops->upload(r->dev->handle, to->masks, from->masks, n_bytes.masks);
    if (g)
        ops->replay(r->dev->handle, g->id);
    else
        queue_round(r);
    if (!ops->wait(r->dev->handle, err) || (watched && !draft_watched(r, orders, err))) return false;
    *answers = (step_answers){r->host.results, r->host.outcomes, r->depth};
    return true;
}

bool runner_read_logits(runner *r, int row, float *logits, errmsg *err) {
    int n_vocab = r->budget->shape.n_vocab;
    const float *from = r->buffers.acts.logits + (size_t)row * op_aligned(n_vocab);
    r->dev->ops->download(r->dev->handle, logits, from, n_vocab * sizeof *logits);
    return r->dev->ops->wait(r->dev->handle, err);
}
