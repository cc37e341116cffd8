/* Reservations: starting a request, growing it, parking it and taking its pages back. */
#include "common/error.h"
#include "scheduler/private.h"

#include <string.h>

/* Waiting for another request's prefill costs a step, so it must save at least this many rows. */
enum { MIN_SHARED_TOKENS = 64 };

/* Besides its own KV and state, a request that starts from the cache holds a snapshot and one page to copy. */
uint64_t sched_pages_needed(const sched_config *config, uint32_t n_tokens) {
    return DIV_UP((uint64_t)n_tokens, config->page_tokens) + 2 * (uint64_t)config->state_pages + 1;
}

uint64_t sched_longest_request(const sched_config *config) {
    uint64_t fixed = sched_pages_needed(config, 0);
    return config->n_pages > fixed ? (config->n_pages - fixed) * config->page_tokens : 0;
}

static struct request_list *list_of(sched *s, sched_phase phase) {
    return phase == SCHED_RUNNING ? &s->running : phase == SCHED_WAITING ? &s->waiting : &s->paused;
}

static uint32_t *count_of(sched *s, sched_phase phase) {
    return phase == SCHED_RUNNING ? &s->stats.n_running : &s->stats.n_waiting;
}

void admission_move(sched *s, sched_request *r, sched_phase phase) {
    if (r->phase != SCHED_OUTSIDE) {
        TAILQ_REMOVE(list_of(s, r->phase), r, link);
        --*count_of(s, r->phase);
    }
    r->phase = phase;
    r->leader = NULL;
    r->is_parked = false;
    if (phase == SCHED_OUTSIDE) return;
    ++*count_of(s, phase);
    struct request_list *list = list_of(s, phase);
    sched_request *older = TAILQ_LAST(list, request_list);
    while (older && older->arrival > r->arrival) older = TAILQ_PREV(older, request_list, link);
    if (older)
        TAILQ_INSERT_AFTER(list, older, r, link);
    else
        TAILQ_INSERT_HEAD(list, r, link);
}

void admission_take(sched *s, id_vec *pages, uint32_t n) {
    kv_tree_evict(s->tree, n);
    vec_reserve(pages, n);
    kv_pool_take(s->pool, n, pages->at + pages->n);
    pages->n += n;
}

static void release(sched *s, id_vec *pages) {
    kv_pool_release(s->pool, (uint32_t)pages->n, pages->at);
    free(pages->at);
    *pages = (id_vec){0};
}

void admission_drop_sources(sched *s, sched_request *r) {
    if (!r->fresh) return;
    release(s, &r->source_state);
    if (r->n_computed % s->config.page_tokens) kv_pool_release(s->pool, 1, &r->source_page);
    r->fresh = false;
}

void admission_stop(sched *s, sched_request *r) {
    admission_drop_sources(s, r);
    kv_pool_unpromise(s->pool, pages_for(s, r->n_reserved) - (uint32_t)r->pages.n);
    release(s, &r->pages);
    release(s, &r->state);
    r->n_cached = s->config.prefix_caching ? r->n_computed : 0;
    vec_push(&s->free_slots, r->slot);
    sched_request *follower;
    TAILQ_FOREACH(follower, &s->waiting, link)
        if (follower->leader == r) follower->leader = NULL;
}

/* The last token of a request is never computed, so it needs no position. */
static uint32_t reserve_until(const sched_request *r, uint32_t n_more) {
    return (uint32_t)MIN((uint64_t)r->max_length - 1, r->tokens.n + n_more);
}

static sched_request *youngest_past_horizon(sched *s) {
    sched_request *r = TAILQ_LAST(&s->running, request_list);
    while (r->tokens.n <= r->n_guaranteed) r = TAILQ_PREV(r, request_list, link);
    return r;
}

/* Parks others until r's reservation can grow, or r itself when it is the youngest that may be parked. */
static bool grow(sched *s, sched_request *r) {
    uint32_t target = reserve_until(r, s->config.horizon / 8);
    uint32_t n_pages = pages_for(s, target) - pages_for(s, r->n_reserved);
    while (kv_pool_headroom(s->pool) < n_pages) {
        sched_request *parked = youngest_past_horizon(s);
        snapshots_bequeath(s, parked);
        admission_stop(s, parked);
        admission_move(s, parked, SCHED_WAITING);
        parked->is_parked = true;
        s->stats.n_parks++;
        if (parked == r) return false;
    }
    kv_pool_promise(s->pool, n_pages);
    r->n_reserved = target;
    return true;
}

void admission_grow(sched *s) {
    for (sched_request *r = TAILQ_FIRST(&s->running); r;) {
        sched_request *older = TAILQ_PREV(r, request_list, link);
        if (r->tokens.n <= r->n_reserved || grow(s, r))
            r = TAILQ_NEXT(r, link);
        else
            r = older ? TAILQ_NEXT(older, link) : TAILQ_FIRST(&s->running);
    }
}

/* Requests that arrive together with one prefix compute it once: the later ones wait, then find it cached. */
static bool find_leader(sched *s, sched_request *r, uint32_t n_usable) {
    sched_request *other, *leader = NULL;
    uint32_t best = n_usable + MIN_SHARED_TOKENS - 1;
    kv_prefix mine = prefix_of(s, r, (uint32_t)r->tokens.n - 1);
    TAILQ_FOREACH(other, &s->running, link) {
        if (rows_left(other) < 2) continue;
        kv_prefix theirs = prefix_of(s, other, (uint32_t)other->tokens.n - 1);
        if (memcmp(&theirs.partition, &mine.partition, sizeof mine.partition) != 0) continue;
        uint32_t n = kv_common_length(theirs.tokens, mine.tokens, MIN(theirs.n_tokens, mine.n_tokens));
        if (n <= best || n <= other->n_computed) continue;
        leader = other;
        best = n;
    }
    if (!leader) return false;
    snapshots_mark(leader, best);
    r->leader = leader;
    r->n_shared = best;
    return true;
}

/* r->pages holds the ids that the cache matched. Returns false, and changes nothing, if the headroom is short. */
static bool reserve(sched *s, sched_request *r, kv_match match) {
    uint32_t n_matched_pages = pages_for(s, match.n_usable), n_whole = match.n_usable / s->config.page_tokens;
    uint32_t n_source = match.state ? s->config.state_pages : 0, n_reserved = reserve_until(r, s->config.horizon);
    uint32_t n_own = pages_for(s, n_reserved) - n_whole + s->config.state_pages;
    uint32_t n_borrowed =
        kv_pool_hold_cost(s->pool, n_matched_pages, r->pages.at) + kv_pool_hold_cost(s->pool, n_source, match.state);
    if (n_own + n_borrowed > kv_pool_headroom(s->pool)) return false;

    kv_pool_hold(s->pool, n_matched_pages, r->pages.at);
    kv_pool_hold(s->pool, n_source, match.state);
    kv_pool_promise(s->pool, n_own);
    for (uint32_t i = 0; i < n_source; i++) vec_push(&r->source_state, match.state[i]);
    if (n_whole < n_matched_pages) r->source_page = r->pages.at[n_whole];
    r->pages.n = n_whole;
    r->n_reserved = r->n_guaranteed = n_reserved;
    return true;
}

static void start(sched *s, sched_request *r, kv_match match) {
    admission_take(s, &r->state, s->config.state_pages);
    r->slot = s->free_slots.at[--s->free_slots.n];
    r->n_computed = r->last_snapshot = match.n_usable;
    r->n_lagging = r->n_drafts = 0;
    r->fresh = true;
    if (match.n_matched > match.n_usable) snapshots_mark(r, match.n_matched); /* A branch point, now seen. */
    s->stats.n_without_snapshot += match.n_matched - match.n_usable;
    admission_move(s, r, SCHED_RUNNING);
}

/* The last token is always computed, for its logits. */
static kv_match look_up(sched *s, sched_request *r) {
    vec_reserve(&r->pages, pages_for(s, (uint32_t)r->tokens.n));
    uint32_t n_wanted = r->scores ? 0 : (uint32_t)r->tokens.n - 1;
    kv_match match = kv_tree_match(s->tree, prefix_of(s, r, n_wanted), r->pages.at);
    r->n_cached = match.n_usable;
    return match;
}

/* This also keeps its prefix from being the next that is evicted. */
void admission_survey(sched *s, sched_request *r) { look_up(s, r); }

sched_backlog sched_count_backlog(const sched *s) {
    sched_backlog backlog = {.n_paused = s->stats.n_waiting};
    const sched_request *r;
    TAILQ_FOREACH(r, &s->running, link) backlog.prefill_rows += rows_left(r) - 1;
    TAILQ_FOREACH(r, &s->waiting, link) {
        uint32_t n_shared = r->leader ? r->n_shared : 0;
        backlog.waiting_rows += r->tokens.n - MAX(r->n_cached, n_shared);
        backlog.waiting_pages += pages_for(s, reserve_until(r, s->config.horizon) - n_shared) + s->config.state_pages;
        backlog.n_paused--;
        backlog.n_parked += r->is_parked;
    }
    return backlog;
}

/* Stops once the next step is full: a request admitted later may find more of its prompt cached. */
void admission_admit(sched *s) {
    if (TAILQ_EMPTY(&s->waiting)) return;
    uint64_t n_rows = 0;
    sched_request *r, *next;
    TAILQ_FOREACH(r, &s->running, link) n_rows += is_long(s, r) ? 0 : MIN(rows_left(r), s->config.max_chunk);

    for (r = TAILQ_FIRST(&s->waiting); r && s->free_slots.n && n_rows < s->config.max_rows; r = next) {
        next = TAILQ_NEXT(r, link);
        if (r->leader && r->leader->n_computed < r->n_shared) continue;
        kv_match match = look_up(s, r);
        if (s->config.prefix_caching && !r->scores && find_leader(s, r, match.n_usable)) continue;
        if (!reserve(s, r, match)) break; /* Nobody overtakes it, so small requests cannot starve a large one. */
        start(s, r, match);
        n_rows += is_long(s, r) ? 0 : MIN(rows_left(r), s->config.max_chunk);
    }
}
