/* What enters the prefix cache. KV enters as prefill computes it and when a request stops. A recurrent state cannot
 * be cut back, so it is saved at the positions that a later prompt may want: the request's marks, and sparsely along
 * a long prompt. The kernel writes these in passing, so they do not cut a chunk. Snapshots use spare headroom only. */
#include "scheduler/private.h"

/* A snapshot this close after another saves too little to be worth its pages. */
enum { MIN_GAP_TOKENS = 16 };

void snapshots_mark(sched_request *r, uint32_t position) {
    uint32_t n = 0;
    for (uint32_t i = 0; i < r->n_marks; i++)
        if (r->marks[i] > r->n_computed && r->marks[i] != position) r->marks[n++] = r->marks[i];
    if (n < SCHED_MAX_MARKS) r->marks[n++] = position;
    r->n_marks = n;
}

/* The first position from `earliest` on that deserves a snapshot. */
static uint32_t next_position(const sched *s, const sched_request *r, uint32_t earliest) {
    /* Sparse ones add at most half to a prompt's pages. */
    uint32_t stride = ROUND_UP(2 * s->config.state_pages * s->config.page_tokens, 1024);
    uint32_t next = ROUND_UP(earliest, stride);
    for (uint32_t i = 0; i < r->n_marks; i++)
        if (r->marks[i] >= earliest) next = MIN(next, r->marks[i]);
    return next;
}

void snapshots_plan(sched *s, sched_item *item) {
    sched_request *r = item->request;
    if (!s->config.prefix_caching || !s->config.state_pages || rows_left(r) == 1) return;
    for (;;) {
        uint32_t at = next_position(s, r, MAX(item->position + 1, r->last_snapshot + MIN_GAP_TOKENS));
        if (at > item->position + item->n_rows || kv_pool_headroom(s->pool) < s->config.state_pages) return;
        if (item->n_snapshots == SCHED_MAX_SNAPSHOTS) {
            item->n_rows = at - 1 - item->position;
            return;
        }
        id_vec *pages = &s->batch.snapshot_pages;
        item->snapshots[item->n_snapshots++] = (sched_snapshot){at - item->position, (uint32_t)pages->n};
        kv_pool_promise(s->pool, s->config.state_pages);
        admission_take(s, pages, s->config.state_pages);
        r->last_snapshot = at;
    }
}

void snapshots_commit(sched *s, const sched_item *item) {
    const sched_request *r = item->request;
    for (uint32_t i = 0; i < item->n_snapshots; i++) {
        const sched_snapshot *snapshot = &item->snapshots[i];
        kv_tree_insert(s->tree, prefix_of(s, r, item->position + snapshot->n_rows), r->pages.at,
                       s->batch.snapshot_pages.at + snapshot->state);
    }
    bool prefilled = item->n_rows - item->n_drafts > 1 || !item->samples;
    if (s->config.prefix_caching && prefilled)
        kv_tree_insert(s->tree, prefix_of(s, r, r->n_computed), r->pages.at, NULL);
}

/* The request's own state becomes the snapshot, with no copy. It has never seen a draft, so it may lag the KV. */
void snapshots_bequeath(sched *s, sched_request *r) {
    if (!s->config.prefix_caching || r->fresh) return;
    uint32_t at = r->n_computed - r->n_lagging;
    if (s->config.state_pages && at >= r->last_snapshot + MIN_GAP_TOKENS)
        kv_tree_insert(s->tree, prefix_of(s, r, at), r->pages.at, r->state.at);
    else
        kv_tree_insert(s->tree, prefix_of(s, r, r->n_computed), r->pages.at, NULL);
}
