/* A worker's /livez and /health, answered from a thread of their own so that a long step or load delays neither. */
#pragma once

#include "worker/worker.h"

/* Listens at once, and serves until the process ends. The vitals last as long. */
bool probes_start(const char *host, int port, const worker_vitals *vitals, errmsg *err);
