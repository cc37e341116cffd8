/* Putting a model on a device, or each rank's shard on its own. Every rank makes this call. */
#pragma once

#include "worker/step/runner.h"

/* It does not move. */
typedef struct {
    model_config config; /* Of the whole model. */
    budget budget;       /* Of this rank. The scheduler's limits are the same on all. */
    weights weights;     /* The digest covers all ranks. */
    runner *runner;      /* The caller frees it, after a failure too. */
} loaded_model;

/* m->config has been read. Nothing large is allocated unless every rank's budget fits. */
bool model_load(loaded_model *m, const worker_config *options, const device *dev, errmsg *err);
