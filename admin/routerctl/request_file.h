/* JSON Lines of requests, which users write for `bench` and `replay`. */
#pragma once

#include "common/buf.h"
#include "common/error.h"

#include <jansson.h>

enum { REQUEST_FILE_VERSION = 1, REQUEST_FILE_MAX_BYTES = 1 << 30 };

typedef struct {
    int line;
    json_t *whole; /* The line's object. */
    json_t *body;  /* That object, or its `request` or `body`. It has `messages` or `prompt`. */
} request_row;

typedef struct {
    json_t *header; /* A first line that has `version` and no request, or NULL. */
    VEC(request_row) rows;
} request_file;

/* On success there is at least one row. A failure names the path and the line. Free the file in either case. */
bool request_file_read(const char *path, request_file *file, errmsg *err);
void request_file_free(request_file *file);
