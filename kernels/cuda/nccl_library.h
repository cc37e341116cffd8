/* The calls that we make to NCCL. They are declared here and looked up at run time, so that neither the build nor a
 * worker with one GPU needs NCCL. tests/cuda/test_nccl_library.c holds them against NCCL's own header. */
#pragma once

#include "common/error.h"

#include <cuda_runtime_api.h>

typedef struct ncclComm *nccl_comm;
typedef unsigned nccl_result; /* 0 is success. */

typedef struct {
    char bytes[128];
} nccl_id;

enum { NCCL_TYPE_BYTE = 1, NCCL_TYPE_WORD = 3, NCCL_OP_SUM = 0 }; /* ncclUint8, ncclUint32 and ncclSum. */

/* Each is the function of that name with "nccl" before it. */
typedef struct {
    nccl_result (*GetUniqueId)(nccl_id *id);
    nccl_result (*CommInitRank)(nccl_comm *comm, int n_ranks, nccl_id id, int rank);
    nccl_result (*CommAbort)(nccl_comm comm);
    nccl_result (*AllGather)(const void *from, void *to, size_t count, unsigned type, nccl_comm comm,
                             cudaStream_t stream);
    nccl_result (*AllReduce)(const void *from, void *to, size_t count, unsigned type, unsigned op, nccl_comm comm,
                             cudaStream_t stream);
    nccl_result (*Send)(const void *from, size_t count, unsigned type, int peer, nccl_comm comm, cudaStream_t stream);
    nccl_result (*Recv)(void *to, size_t count, unsigned type, int peer, nccl_comm comm, cudaStream_t stream);
    nccl_result (*GroupStart)(void);
    nccl_result (*GroupEnd)(void);
    const char *(*GetErrorString)(nccl_result result);
    const char *(*GetLastError)(nccl_comm unused);
} nccl_calls;

/* Also gives NCCL its settings, through the environment. The library stays loaded until the process ends. */
bool nccl_library_load(nccl_calls *calls, errmsg *err);

/* Refuses a /dev/shm that is too small for that many ranks. */
bool nccl_library_has_room(int n_ranks, errmsg *err);
