/* The turn of a step: share its rows out, then record what it computed. */
#include "common/error.h"
#include "scheduler/private.h"

sched *sched_new(const sched_config *config) {
    CHECK(config->max_seqs && config->max_seqs <= config->max_rows && config->max_chunk);
    sched *s = mem_zalloc(1, sizeof *s);
    s->config = *config;
    s->pool = kv_pool_new(config->n_pages);
    s->tree = kv_tree_new(s->pool, config->page_tokens, config->state_pages, key_shift(s));
    TAILQ_INIT(&s->waiting);
    TAILQ_INIT(&s->running);
    TAILQ_INIT(&s->paused);
    for (uint32_t slot = config->max_seqs; slot--;) vec_push(&s->free_slots, slot);
    s->batch.items = mem_zalloc(config->max_seqs, sizeof *s->batch.items);
    return s;
}

void sched_free(sched *s) {
    if (!s) return;
    kv_tree_free(s->tree);
    kv_pool_free(s->pool);
    free(s->free_slots.at);
    free(s->batch.items);
    free(s->batch.snapshot_pages.at);
    free(s);
}

void sched_add(sched *s, sched_request *r) {
    CHECK(r->tokens.n && r->tokens.n < r->max_length && r->max_length <= sched_longest_request(&s->config));
    r->arrival = s->n_arrivals++;
    for (uint32_t i = 0; i < r->n_marks; i++) r->marks[i] -= MIN(r->marks[i], key_shift(s));
    snapshots_mark(r, (uint32_t)r->tokens.n - 1); /* The same prompt again, or another choice of it. */
    vec_reserve(&r->keys, 1);
    extend_keys(r);
    admission_survey(s, r);
    admission_move(s, r, SCHED_WAITING);
}

static void leave(sched *s, sched_request *r, sched_phase next) {
    if (r->phase == SCHED_RUNNING) {
        snapshots_bequeath(s, r);
        admission_stop(s, r);
    }
    free(r->pages.at);
    r->pages = (id_vec){0};
    admission_move(s, r, next);
}

void sched_remove(sched *s, sched_request *r) {
    leave(s, r, SCHED_OUTSIDE);
    free(r->keys.at);
    r->keys = (prefix_keys){0};
}

void sched_pause(sched *s, sched_request *r, bool paused) {
    if (paused != (r->phase == SCHED_PAUSED)) leave(s, r, paused ? SCHED_PAUSED : SCHED_WAITING);
}

void sched_reset_cache(sched *s) { kv_tree_clear(s->tree); }

/* Drafts get what is left once every running request has a row, and stay inside the reservation. The log has two
 * halves that steps use in turn; a request with rows in it is decoding, and so is in the very next step. */
static void plan_drafts(sched *s, sched_item *item) {
    sched_batch *b = &s->batch;
    sched_request *r = item->request;
    uint32_t room = MIN(s->config.max_draft_rows, s->config.max_rows - s->stats.n_running) - b->n_draft_rows;
    item->n_drafts = MIN(MIN(r->n_drafts, room), r->n_reserved - (uint32_t)r->tokens.n);
    item->log_out = s->stats.n_steps % 2 * s->config.max_draft_rows + b->n_draft_rows;
    item->n_replay = r->n_lagging;
    item->log_in = r->log_row;
    item->n_rows += item->n_drafts;
    b->n_draft_rows += item->n_drafts;
}

/* Gives r as many rows as it can use before the step has `limit`. */
static void plan_item(sched *s, sched_request *r, uint32_t limit) {
    sched_batch *b = &s->batch;
    uint32_t most = MIN(rows_left(r), s->config.max_chunk), scored_room = s->config.max_scored_rows - b->n_scored_rows;
    if (r->scores && rows_left(r) - 1 > scored_room) most = MIN(most, scored_room);
    if (b->n_rows >= limit || !most) return;
    sched_item *item = &b->items[b->n_items++];
    *item = (sched_item){.request = r, .position = r->n_computed, .fresh = r->fresh};
    item->n_rows = MIN(most, limit - b->n_rows);
    snapshots_plan(s, item);
    item->samples = item->n_rows == rows_left(r);
    if (r->scores) b->n_scored_rows += item->n_scored = item->n_rows - item->samples;
    if (rows_left(r) == 1) plan_drafts(s, item);
    b->n_rows += item->n_rows;

    uint32_t n_pages = pages_for(s, MIN(r->n_reserved, item->position + item->n_rows + s->config.max_chain));
    if (n_pages > r->pages.n) admission_take(s, &r->pages, n_pages - (uint32_t)r->pages.n);
    item->state_in = r->fresh ? r->source_state.at : r->state.at;
    if (r->fresh && r->n_computed % s->config.page_tokens) {
        item->copies = true;
        item->copy_from = r->source_page;
        item->copy_to = r->pages.at[r->n_computed / s->config.page_tokens];
    }
}

/* Streams get their row first. Prefills share the rest, oldest first, with half kept for long ones if there are any. */
sched_batch *sched_plan(sched *s) {
    sched_batch *b = &s->batch;
    b->n_items = b->n_rows = b->n_draft_rows = b->n_scored_rows = 0;
    admission_grow(s);
    admission_admit(s);

    bool any_long = false;
    sched_request *r;
    TAILQ_FOREACH(r, &s->running, link) {
        if (rows_left(r) == 1) plan_item(s, r, s->config.max_rows);
        any_long |= is_long(s, r);
    }
    if (b->n_items < s->stats.n_running) {
        uint32_t limit = s->config.max_rows - (any_long ? DIV_UP(s->config.max_rows - b->n_rows, 2) : 0);
        TAILQ_FOREACH(r, &s->running, link)
            if (rows_left(r) > 1 && !is_long(s, r)) plan_item(s, r, limit);
        TAILQ_FOREACH(r, &s->running, link)
            if (is_long(s, r)) plan_item(s, r, s->config.max_rows);
    }
    return b->n_items ? b : NULL;
}

static sched_finish add_token(sched_request *r, int32_t token) {
    if (token == SCHED_NO_TOKEN) return SCHED_FAILED;
    vec_push(&r->tokens, (uint32_t)token);
    for (uint32_t i = 0; i < r->n_stop_tokens; i++)
        if (r->stop_tokens[i] == (uint32_t)token) return SCHED_STOP;
    return r->tokens.n == r->max_length ? SCHED_LENGTH : SCHED_UNFINISHED;
}

/* An accepted run goes token by token through the path of plain decoding, so the first end condition cuts it. */
static void commit_item(sched *s, sched_item *item) {
    sched_request *r = item->request;
    uint32_t n_taken = 0;
    CHECK(item->samples ? item->n_tokens && item->n_tokens <= item->n_drafts + 1 : !item->n_tokens);
    while (n_taken < item->n_tokens && !item->finish) item->finish = add_token(r, item->tokens[n_taken++]);
    item->n_tokens = n_taken - (item->finish == SCHED_FAILED);
    if (item->finish == SCHED_FAILED) {
        /* The cause may lie in what it took from the cache, or in what it has put there. */
        if (!item->is_dead_end) kv_tree_forget(s->tree, prefix_of(s, r, (uint32_t)r->tokens.n - key_shift(s)));
        admission_stop(s, r);
        admission_move(s, r, SCHED_OUTSIDE);
        sched_remove(s, r);
        return;
    }
    admission_drop_sources(s, r);
    extend_keys(r);
    r->n_lagging = n_taken - item->samples;
    r->log_row = item->log_out;
    r->n_computed += item->n_rows - item->n_drafts + r->n_lagging;
    r->n_drafts = 0;
    r->scores &= !item->samples;
    snapshots_commit(s, item);
    if (item->finish) sched_remove(s, r);
}

void sched_commit(sched *s) {
    sched_batch *b = &s->batch;
    for (uint32_t i = 0; i < b->n_items; i++) commit_item(s, &b->items[i]);
    kv_pool_release(s->pool, (uint32_t)b->snapshot_pages.n, b->snapshot_pages.at);
    b->snapshot_pages.n = 0;
    s->stats.n_steps++;
    s->stats.n_rows += b->n_rows;
}

sched_stats sched_statistics(const sched *s) {
    sched_stats stats = s->stats;
    stats.pages = *kv_pool_counts(s->pool);
    return stats;
}

bool sched_take_cache_news(sched *s, prefix_keys *news) { return kv_tree_take_news(s->tree, news); }
void sched_list_cache(const sched *s, prefix_keys *keys) { kv_tree_list_keys(s->tree, keys); }

static void count_holds(uint32_t *holds, const id_vec *pages) {
    for (size_t i = 0; i < pages->n; i++) holds[pages->at[i]]++;
}

void sched_check(const sched *s) {
    uint32_t n_pages = s->config.n_pages, n_promised = 0, n_running = 0;
    uint32_t *holds = mem_zalloc(2 * (size_t)n_pages, sizeof *holds), *cache_refs = holds + n_pages;
    const sched_request *r;
    TAILQ_FOREACH(r, &s->running, link) {
        CHECK(r->n_computed < r->tokens.n && r->pages.n <= pages_for(s, r->n_reserved));
        count_holds(holds, &r->pages);
        count_holds(holds, &r->state);
        count_holds(holds, &r->source_state);
        if (r->fresh && r->n_computed % s->config.page_tokens) holds[r->source_page]++;
        n_promised += pages_for(s, r->n_reserved) - (uint32_t)r->pages.n;
        n_running++;
    }
    CHECK(n_running == s->stats.n_running && n_running + s->free_slots.n == s->config.max_seqs);
    count_holds(holds, &s->batch.snapshot_pages);
    kv_tree_check(s->tree, cache_refs);
    kv_pool_check(s->pool, holds, cache_refs, n_promised);
    free(holds);
}
