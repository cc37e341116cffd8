/* How an output stands to a recorded one. Both are arrays of choices, as reply_choices makes them. */
#pragma once

#include <jansson.h>

typedef enum { VERDICT_EXACT, VERDICT_EQUAL, VERDICT_DIFFERENT, VERDICT_FAILED, N_VERDICTS } verdict;

extern const char *const verdict_names[N_VERDICTS];

verdict verdict_of(const json_t *recorded, const json_t *replayed);

/* Where two outputs that are not exact first part: `choice`, `field`, and the `recorded` and `replayed` values from
 * there. `token` is the place of the first token that differs, with its two ids, if both outputs have ids. `byte` is
 * the place in a text. What is not known is null. Places count from 0. */
json_t *verdict_first_difference(const json_t *recorded, const json_t *replayed);
