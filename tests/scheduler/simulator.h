/* The real scheduler and cache around a fake model.
 *
 * Where a device would keep KV or a state, the fake keeps a hash of the whole prefix behind it, and it checks every
 * one that a step reads. So a page that is shared, copied, evicted or overwritten wrongly fails at once. */
#pragma once

#include "scheduler/scheduler.h"

typedef struct {
    sched_request request; /* First, so that the scheduler's pointer is also one to this. */
    uint32_t n_prompt;
    uint32_t n_cached; /* Where its first step began. */
    uint32_t n_starts; /* Times that it was admitted. */
    uint32_t n_rows;   /* Computed for it, in all. */
    uint64_t first_step;
    uint32_t n_right; /* Of the drafts that it asks for, this many are right. */
    bool poisoned;    /* Its next logits are not finite. */
    sched_finish finish;
} sim_request;

typedef struct {
    sched_config config;
    sched *sched;
    uint64_t *cells; /* [n_pages][page_tokens] */
    uint64_t *log;   /* [2 * max_draft_rows] */
    uint64_t n_steps;
} simulator;

enum { SIM_VOCAB = 50 };

void sim_start(simulator *sim, sched_config config);
void sim_stop(simulator *sim); /* Asserts that the pool is whole. */

/* A request whose prompt is empty until sim_append and sim_append_random extend it. */
sim_request *sim_request_new(void);
void sim_append(sim_request *r, const uint32_t *tokens, uint32_t n);
void sim_append_random(sim_request *r, uint64_t seed, uint32_t n);
void sim_add(simulator *sim, sim_request *r, uint32_t max_tokens);
void sim_request_free(sim_request *r);

bool sim_step(simulator *sim); /* Checks the books. False if nothing could run. */
void sim_drain(simulator *sim);
