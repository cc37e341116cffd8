/* Several copies of a model on one machine. */
#pragma once

#include "worker/config.h"

/* Limits a config to one of n equal shares of the host's cores and free memory. Call it once, before any replica
 * starts: each would otherwise count the memory that the others have budgeted and not yet touched. */
bool host_share_out(worker_config *config, int n_replicas, errmsg *err);
worker_config host_share_of(const worker_config *shared, int index); /* With GPUs of its own. */
