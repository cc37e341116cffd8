/* Decides how much to speculate: how deep the MTP head drafts, whose proposal each request follows, and how many of
 * its tokens the next step verifies. It aims at the most tokens per unit of time, from each draft's chance of
 * standing and the measured cost of a row. No decision here can change an output. Reads no clock or device. */
#pragma once

#include "scheduler/scheduler.h"
#include "worker/speculation/drafter.h"

enum { SPECULATION_MAX_DRAFTERS = 3 };

typedef struct speculation speculation;

/* A count of successes in trials that forgets the old ones. */
typedef struct {
    float hits, trials;
} tally;

/* One request's share. Starts zeroed. */
typedef struct {
    struct {
        void *memory;
        proposal proposal; /* For the tokens that come next. */
        tally record;      /* Hits against trials, */
        tally luck;        /* and against the hits that were expected. */
    } drafters[SPECULATION_MAX_DRAFTERS];
    proposal chosen; /* With the chance that each token stands in place of its confidence. */
    bool greedy;
    matcher *grammar; /* The request's, if it has one. */
} request_drafts;

void request_drafts_free(request_drafts *d);

typedef struct {
    int fixed_depth; /* Verify this many drafts whatever they cost; 0 adapts. */
    int max_chain;   /* 0 without an MTP head. */
    int max_draft_rows;
    drafter *only; /* If not NULL, it replaces the drafters. */
} speculation_config;

speculation *speculation_new(const speculation_config *config);
void speculation_free(speculation *s); /* Accepts NULL. */

/* In each of these, drafts[i] and outcomes[i] belong to plan->items[i]. */

/* Before a step: the most tokens that the head should draft at its end. With `watched`, speculation_go_on will be asked
 * after each of them. */
int speculation_depth(speculation *s, const sched_batch *plan, request_drafts *const *drafts, bool watched);
bool speculation_go_on(const speculation *s, const sched_batch *plan, request_drafts *const *drafts,
                       const op_outcome *outcomes);
/* After its commit: learns from the step, which took step_ns with n_passes of the head, and sets the n_drafts of each
 * request that goes on decoding. */
void speculation_next(speculation *s, const sched_batch *plan, request_drafts *const *drafts,
                      const op_outcome *outcomes, int n_passes, uint64_t step_ns);
