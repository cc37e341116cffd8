/* The /metrics page. */
#pragma once

#include "router/api/metrics.h"

typedef struct {
    bool is_draining;
    int n_connections;
    uint64_t held_bytes;
} prometheus_router;

void prometheus_write(metrics_book *book, const fleet *f, const prometheus_router *router, buf *out);
