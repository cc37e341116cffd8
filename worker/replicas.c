#include "worker/replicas.h"

#include "common/util.h"
#include "kernels/cpu/cores.h"
#include "worker/host_memory.h"

#include <errno.h>
#include <string.h>

bool replicas_share_host(worker_config *config, int n_replicas, errmsg *err) {
    if (n_replicas == 1) return true;
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed))
        return err_set(err, "cannot count the cores: %s", strerror(errno));
    if (!config->n_threads) config->n_threads = MAX(1, cores_usable(&allowed, "") / n_replicas);
    uint64_t available;
    if (!host_memory_available("", &available, err)) return false;
    config->host_memory_limit = MAX(1, available / (uint64_t)n_replicas);
    return true;
}

worker_config replicas_config(const worker_config *shared, int index) {
    worker_config config = *shared;
    config.first_gpu = index;
    return config;
}
