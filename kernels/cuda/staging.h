/* Carries weights to the card as BF16 through two pinned buffers: host threads fill one while the other travels. */
#pragma once

#include "kernels/cuda/device.h"

/* n_threads may be 0, for as many as help. The buffers belong to the device. */
cuda_staging *cuda_staging_new(cuda_device *d, int n_threads, errmsg *err);
void cuda_staging_free(cuda_staging *staging); /* Accepts NULL. */

/* Queues the copies of [desc->n, desc->k]. The parts have been read when this returns. */
void cuda_staging_send(cuda_staging *staging, void *to, const op_matrix_desc *desc);
