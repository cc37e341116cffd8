#include "worker/host/share.h"

#include "common/util.h"
#include "kernels/cpu/cores.h"
#include "worker/host/memory.h"

bool host_share_out(worker_config *config, int n_replicas, errmsg *err) {
    if (n_replicas == 1) return true;
    if (!config->n_threads) config->n_threads = MAX(1, cores_available() / n_replicas);
    uint64_t available;
    if (!host_memory_available("", &available, err)) return false;
    config->host_memory_limit = MAX(1, available / (uint64_t)n_replicas);
    return true;
}

worker_config host_share_of(const worker_config *shared, int index) {
    worker_config config = *shared;
    config.first_gpu = index * MAX(1, config.n_ranks);
    return config;
}
