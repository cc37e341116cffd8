/* What the scheduler's files share. */
#pragma once

#include "common/util.h"
#include "scheduler/scheduler.h"

TAILQ_HEAD(request_list, sched_request);

struct sched {
    sched_config config;
    kv_pool *pool;
    kv_tree *tree;                                /* Stays empty without prefix caching. */
    struct request_list waiting, running, paused; /* Each oldest first. */
    id_vec free_slots;
    uint64_t n_arrivals;
    sched_batch batch;
    sched_stats stats;
};

static inline uint32_t pages_for(const sched *s, uint32_t n_tokens) { return DIV_UP(n_tokens, s->config.page_tokens); }
static inline uint32_t rows_left(const sched_request *r) { return (uint32_t)r->tokens.n - r->n_computed; }

/* The cache's key for r's first n positions. With an MTP head it is shifted by one token, and the token that drops off
 * the front joins the partition. */
static inline uint32_t key_shift(const sched *s) { return s->config.max_chain > 0; }
static inline kv_prefix prefix_of(const sched *s, const sched_request *r, uint32_t n) {
    kv_partition partition = {{r->tenant[0], r->tenant[1], key_shift(s) ? r->tokens.at[0] : 0}};
    return (kv_prefix){partition, r->tokens.at + key_shift(s), n, r->keys.at};
}

/* Names all of a request's tokens, for the cache. */
static inline void extend_keys(sched_request *r) { prefix_keys_extend(&r->keys, r->tenant, r->tokens.at, r->tokens.n); }

/* A prefill of many steps shares each of them, so that short prompts do not queue behind it. */
static inline bool is_long(const sched *s, const sched_request *r) { return rows_left(r) > 4 * s->config.max_rows; }

/* admission.c: who holds and is promised which pages. */
void admission_move(sched *s, sched_request *r, sched_phase phase); /* Changes its list, and nothing else. */
void admission_grow(sched *s);                                      /* Reserves each running request's next row. */
void admission_admit(sched *s);
void admission_survey(sched *s, sched_request *r);        /* Notes what is cached of a request that begins to wait. */
void admission_take(sched *s, id_vec *pages, uint32_t n); /* Appends n promised pages. */
void admission_drop_sources(sched *s, sched_request *r);  /* Ends `fresh`. */
void admission_stop(sched *s, sched_request *r); /* Every way out of SCHED_RUNNING; the caller then moves it. */

/* snapshots.c: what enters the prefix cache, and when. */
void snapshots_mark(sched_request *r, uint32_t position);
void snapshots_plan(sched *s, sched_item *item); /* May shorten the item. */
void snapshots_commit(sched *s, const sched_item *item);
void snapshots_bequeath(sched *s, sched_request *r); /* Caches all that a request about to stop has computed. */
