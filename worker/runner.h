/* Runs the scheduler's plans on a device: turns a plan into the arrays that kernels read, queues the forward pass or
 * replays its graph, and reads the tokens back. All of its memory is taken when it is made. */
#pragma once

#include "scheduler/scheduler.h"
#include "worker/weights.h"

typedef struct runner runner;

/* The device memory that runner_new takes besides the pool. */
uint64_t runner_bytes(const device *dev, const op_shape *shape, uint32_t state_pages);
/* The device and the weights outlive it. */
runner *runner_new(const device *dev, const weights *w, const op_shape *shape, const sched_config *pool, errmsg *err);
void runner_free(runner *r); /* Accepts NULL. */

/* Each item's request is a submission. Returns one result for each item that samples, in order, valid until the next
 * step; or NULL if the device is lost. */
const op_result *runner_step(runner *r, const sched_batch *plan, errmsg *err);
/* The logits behind one of the last step's results. */
bool runner_read_logits(runner *r, int result, float *logits, errmsg *err);
