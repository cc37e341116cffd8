/* A heap of the tenants that wait, ranked by what they have been charged, each with a heap of its tickets. */
#include "router/fleet/fair_queue.h"

#include "common/buf.h"
#include "common/id_map.h"
#include "common/util.h"

#include <stdbool.h>

typedef VEC(fair_place *) heap;

typedef struct fair_share {
    fair_place place; /* First, as it is in a ticket. */
    uint64_t n_turns;
    heap by_priority;
    TAILQ_HEAD(, fair_ticket) by_age;
} fair_share;

struct fair_queue {
    id_map shares; /* By tenant, of all that have ever waited. */
    heap waiting;
    int64_t last_rank; /* Of the share that was last served. */
    uint64_t n_arrivals;
};

static bool goes_before(const fair_place *a, const fair_place *b) {
    return a->rank != b->rank ? a->rank < b->rank : a->arrival < b->arrival;
}

static void heap_put(heap *h, size_t i, fair_place *p) {
    h->at[i] = p;
    p->index = i;
}

/* Settles p, starting from the hole at i. */
static void heap_sift(heap *h, size_t i, fair_place *p) {
    for (; i && goes_before(p, h->at[(i - 1) / 2]); i = (i - 1) / 2) heap_put(h, i, h->at[(i - 1) / 2]);
    for (size_t child; (child = 2 * i + 1) < h->n; i = child) {
        if (child + 1 < h->n && goes_before(h->at[child + 1], h->at[child])) child++;
        if (!goes_before(h->at[child], p)) break;
        heap_put(h, i, h->at[child]);
    }
    heap_put(h, i, p);
}

static void heap_add(heap *h, fair_place *p) {
    vec_push(h, p);
    heap_sift(h, h->n - 1, p);
}

static void heap_remove(heap *h, const fair_place *p) {
    fair_place *last = h->at[--h->n];
    if (last != p) heap_sift(h, p->index, last);
}

static fair_share *add_share(fair_queue *q, uint64_t tenant) {
    fair_share *share = mem_zalloc(1, sizeof *share);
    TAILQ_INIT(&share->by_age);
    id_map_add(&q->shares, tenant, share);
    return share;
}

static void free_share(void *share) {
    free(((fair_share *)share)->by_priority.at);
    free(share);
}

fair_queue *fair_queue_new(void) { return mem_zalloc(1, sizeof(fair_queue)); }

void fair_queue_free(fair_queue *q) {
    id_map_clear(&q->shares, free_share);
    free(q->waiting.at);
    free(q);
}

void fair_queue_add(fair_queue *q, fair_ticket *t, uint64_t tenant, int64_t priority) {
    fair_share *share = id_map_find(&q->shares, tenant);
    if (!share) share = add_share(q, tenant);
    *t = (fair_ticket){.place = {.rank = priority, .arrival = q->n_arrivals++}, .share = share};
    if (!share->by_priority.n) {
        share->place.rank = MAX(share->place.rank, q->last_rank);
        share->place.arrival = t->place.arrival;
        heap_add(&q->waiting, &share->place);
    }
    heap_add(&share->by_priority, &t->place);
    TAILQ_INSERT_TAIL(&share->by_age, t, next);
}

void fair_queue_remove(fair_queue *q, fair_ticket *t) {
    fair_share *share = t->share;
    heap_remove(&share->by_priority, &t->place);
    TAILQ_REMOVE(&share->by_age, t, next);
    if (!share->by_priority.n) heap_remove(&q->waiting, &share->place);
}

fair_ticket *fair_queue_peek(const fair_queue *q) {
    if (!q->waiting.n) return NULL;
    const fair_share *share = (const fair_share *)q->waiting.at[0];
    bool oldest_is_due = (share->n_turns + 1) % FAIR_OLDEST_EVERY == 0;
    return oldest_is_due ? TAILQ_FIRST(&share->by_age) : (fair_ticket *)share->by_priority.at[0];
}

void fair_queue_serve(fair_queue *q, fair_ticket *t, uint32_t cost) {
    q->last_rank = t->share->place.rank;
    t->share->n_turns++;
    fair_queue_charge(q, t, cost);
    fair_queue_remove(q, t);
}

void fair_queue_charge(fair_queue *q, const fair_ticket *t, uint32_t cost) {
    if (!q->waiting.n) return;
    fair_place *place = &t->share->place;
    place->rank += cost;
    if (t->share->by_priority.n) heap_sift(&q->waiting, place->index, place);
}

size_t fair_queue_count(const fair_queue *q, uint64_t tenant) {
    const fair_share *share = id_map_find(&q->shares, tenant);
    return share ? share->by_priority.n : 0;
}
