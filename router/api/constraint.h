/* What a chat request lets the model write: its tools, the form of its answer and its budget for thinking. */
#pragma once

#include "router/api/generation.h"

/* Once the prompts are read: gives each its rules for calls, and its grammar if the request needs one. Slow for large
 * schemas, and fit for any thread. */
bool constraint_apply(generation *g, const json_t *request, api_error *e);
