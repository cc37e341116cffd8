/* What the router counts, and its Prometheus text. Requests are counted by choice. Zeroed to start. */
#pragma once

#include "router/fleet/fleet.h"

enum { HISTOGRAM_BOUNDS = 19 }; /* 1, 2, 5, 10, ... 1,000,000 milliseconds or tokens. */

typedef struct {
    uint64_t counts[HISTOGRAM_BOUNDS + 1];
    double sum;
} histogram;

typedef struct {
    uint64_t stopped, at_length, cancelled, failed;
    uint64_t refused, rejected; /* HTTP requests that got a 503, or a 4xx, in place of a start. */
    uint64_t prompt_tokens, cached_tokens, generated_tokens;
    uint64_t drafted[LINK_MAX_DRAFTS], accepted[LINK_MAX_DRAFTS]; /* By position in a round's drafts. */
    histogram queue_ms, first_token_ms, between_tokens_ms, per_token_ms, whole_ms;
    histogram prompt_length, output_length;
} metrics;

void histogram_add(histogram *h, double value);
void metrics_count_drafts(metrics *m, const Pb__Output *output);
void metrics_write(const metrics *m, const fleet *f, buf *out);
