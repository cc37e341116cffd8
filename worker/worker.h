/* A worker process: an engine, and the loop that joins it to a router. */
#pragma once

#include "worker/config.h"

enum {
    WORKER_DID_NOT_START = 1, /* It could not load the model, or the router could not use it. */
    WORKER_LOST = 3,          /* Its device failed or hung. Another worker may do better. */
};

/* Loads the model, dials the router and serves until the process is ended. Returns an exit status on failure. A worker
 * keeps nothing that a router cannot send again, so any signal may end it. */
int worker_run(const worker_config *config, const char *router_address, errmsg *err);
