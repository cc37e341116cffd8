/* The model, written once over the operations header. */
#pragma once

#include "worker/weights.h"

/* On the device. Each has a row for every row of the largest batch, unless marked. */
typedef struct {
    float *residual;   /* [hidden] */
    op_act *normed;    /* [hidden] */
    op_act *projected; /* [the widest of a mixer's inputs and the MLP] */
    op_act *mixed;     /* [the widest of a mixer's outputs] */
    op_act *delta;     /* [hidden]: what a mixer or an MLP adds to the residual. */
    op_act *sampled;   /* [samples, hidden] */
    float *logits;     /* [samples, aligned vocabulary] */
} activations;

/* Queues one step: from batch->tokens to batch->results. */
void forward(const device *dev, const weights *w, const activations *a, const op_batch *batch);
