/* Who goes next. Tenants that are waiting take turns so that each is charged the same cost, and one that was away has
 * saved nothing up. A tenant's own tickets go by priority and then by age, but every FAIR_OLDEST_EVERY-th turn goes to
 * its oldest, so that no priority starves another. Each call takes logarithmic time. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <sys/queue.h>

enum { FAIR_OLDEST_EVERY = 8 };

typedef struct fair_queue fair_queue;

typedef struct {
    int64_t rank;
    uint64_t arrival;
    size_t index;
} fair_place;

/* The owner embeds it, and reads none of it. */
typedef struct fair_ticket {
    fair_place place;
    struct fair_share *share;
    TAILQ_ENTRY(fair_ticket) next;
} fair_ticket;

fair_queue *fair_queue_new(void);
void fair_queue_free(fair_queue *q);

void fair_queue_add(fair_queue *q, fair_ticket *t, uint64_t tenant, int64_t priority); /* Lower is sooner. */
void fair_queue_remove(fair_queue *q, fair_ticket *t);
fair_ticket *fair_queue_peek(const fair_queue *q);                   /* NULL if it is empty. */
void fair_queue_serve(fair_queue *q, fair_ticket *t, uint32_t cost); /* Removes the ticket that is next. */
/* For what a ticket that was served goes on to use. That is free while nobody waits. */
void fair_queue_charge(fair_queue *q, const fair_ticket *t, uint32_t cost);
size_t fair_queue_count(const fair_queue *q, uint64_t tenant);
