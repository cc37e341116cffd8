/* The router: serves the HTTP API, and hands its requests to the workers that dial in. */
#pragma once

#include "common/options.h"

#include <stdint.h>

typedef struct {
    const char *link; /* Where workers dial: see proto/link.h. The caller sets it; it is not in router_options. */
    const char *host;
    int port; /* 0 takes any free one. */
    const char *api_key;
    uint64_t max_body_bytes;
    int max_connections;
    int max_queued_requests;
    uint64_t max_queued_bytes;
    int worker_wait_seconds; /* How long a request waits while there is no worker at all. */
    int heartbeat_seconds;
    int send_timeout_seconds;
    int drain_seconds;
} router_config;

extern const router_config router_defaults;
extern const option router_options[];

/* Logs "listening on http://HOST:PORT" and serves until SIGTERM or SIGINT. It then lets open requests finish for up
 * to drain_seconds, or until a second signal, so workers should outlive it. Returns false if it could not start. */
bool router_run(const router_config *config, errmsg *err);
