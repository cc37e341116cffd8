/* Opens the devices of one replica. With --tensor-parallel-size, this process becomes rank 0 and starts the others.
 * They load their shards as it makes its engine, and then run each step that it runs, until device_close. */
#pragma once

#include "worker/config.h"
#include "worker/replica/device.h"

/* Before this process has opened a GPU. device_close is due even after a failure. */
bool replica_open(device *dev, const worker_config *config, errmsg *err);
