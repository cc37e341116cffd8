/* The reading halves of the dialects, for the files that define them. dialect.h describes the functions. */
#pragma once

#include "router/api/api_error.h"

#include <jansson.h>

json_t *responses_translate(const json_t *body, api_error *e);
json_t *messages_translate(const json_t *body, api_error *e);

/* A function in a namespace is shown to the model under both names, with this between them. */
#define RESPONSES_NAMESPACE_MARK "::"
