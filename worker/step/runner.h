/* Runs the scheduler's plans on a device: uploads a plan, queues the round or replays its graph, and reads the answers
 * back. A round verifies, accepts and drafts. With ranks, all that rank 0's runner does is done by the others' too. */
#pragma once

#include "worker/load/budget.h"

typedef struct runner runner;

/* Valid until the next step. */
typedef struct {
    const op_result *results;   /* For each item in order: n_scored, then n_drafts + 1 if it samples. */
    const op_outcome *outcomes; /* One for each item, if any samples. */
    int n_passes;               /* Of the MTP head. */
} step_answers;

typedef struct {
    int depth; /* Passes of the MTP head. A graph may make a few more. */
    /* Asked after each pass, on a device where looking costs nothing. */
    bool (*go_on)(void *context, const op_outcome *outcomes);
    void *context;
} draft_orders;

/* Takes the pool and the buffers. The device, the weights and the budget outlive it. */
runner *runner_new(const device *dev, const weights *w, const budget *b, errmsg *err);
void runner_free(runner *r); /* Accepts NULL. */

/* On any rank but 0: does what rank 0 does, until the device is lost. */
void runner_follow(runner *r, errmsg *err);

/* Each item's request is a submission. Returns false if the device is lost. */
bool runner_step(runner *r, const sched_batch *plan, const draft_orders *orders, step_answers *answers, errmsg *err);
/* A row of the last logits computed: the head's last pass if there was one, else the model's. */
bool runner_read_logits(runner *r, int row, float *logits, errmsg *err);
