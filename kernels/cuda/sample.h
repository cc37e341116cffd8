/* ops.h's `sample`. */
#pragma once

#include "kernels/ops.h"

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { CUDA_MAX_VOCAB = 1 << 23 }; /* The mass of a row fits 64 bits. */

size_t cuda_sample_scratch_bytes(const op_shape *shape);

/* Queues three kernels, for one sample or more. scratch may hold anything, and is free between calls. */
void cuda_sample(cudaStream_t stream, void *scratch, int n_vocab, const float *logits, const op_batch *batch);

#ifdef __cplusplus
}
#endif
