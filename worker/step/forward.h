/* The model, written once over the operations header. */
#pragma once

#include "worker/load/weights.h"

/* On the device. Each has a row for every row of the largest batch, unless marked. */
typedef struct {
    float *residual;   /* [hidden] */
    op_act *normed;    /* [hidden] */
    op_act *projected; /* [the widest of a mixer's inputs, the MLP and the MTP stem] */
    op_act *mixed;     /* [the widest of a mixer's outputs] */
    op_act *delta;     /* [hidden]: what a mixer or an MLP adds to the residual. */
    op_act *sampled;   /* [samples, hidden] */
    float *logits;     /* [samples, this rank's tokens, aligned] */
    char *logs;        /* Each Gated DeltaNet layer's log of drafts, */
    size_t log_bytes;  /* of this size. */
} activations;

/* Queues one step: from batch->tokens to batch->results and batch->outcomes. With an MTP head, it also stores the
 * head's KV for every row and starts the chain. */
void forward(const device *dev, const weights *w, const activations *a, const op_batch *batch, const op_chain *chain);
/* Then, in a step that sampled: one more draft for each sequence, into batch->outcomes. Passes count from 0. */
void forward_draft(const device *dev, const weights *w, const activations *a, const op_batch *batch,
                   const op_chain *chain, int pass);
