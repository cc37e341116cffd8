/* Keeps a router and its worker running on this machine, as child processes. */
#pragma once

#include "router/router.h"
#include "worker/worker.h"

/* Restarts a child that dies, and gives up on one that cannot start. On SIGTERM, SIGINT or SIGHUP the router drains
 * first, and the worker is ended after it. Returns the exit status. The calling process has one thread. */
int supervise(const router_config *router, const worker_config *worker);

/* One role in this process. Each logs its failure and returns the exit status. */
int run_router(const router_config *config);
int run_worker(const worker_config *config, const char *router_address);
