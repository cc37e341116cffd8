#include "proto/checks.h"

#include "common/util.h"

#include <math.h>

/* Without an early exit it is vectorised, and a prompt has many ids. */
bool link_ids_are_below(const uint32_t *ids, size_t n, uint32_t limit) {
    uint32_t highest = 0;
    for (size_t i = 0; i < n; i++) highest = MAX(highest, ids[i]);
    return !n || highest < limit;
}

bool link_sampling_is_valid(const Pb__Sampling *s) {
    return s && s->temperature >= 0 && s->top_p >= 0 && s->top_p <= 1 && s->min_p >= 0 && s->min_p <= 1 &&
           s->repetition_penalty > 0 &&
           isfinite(s->temperature + s->repetition_penalty + s->frequency_penalty + s->presence_penalty);
}
