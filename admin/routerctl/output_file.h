/* A file that a command saves when it ends. */
#pragma once

#include "common/buf.h"
#include "common/error.h"

/* So that a wrong path is found before a long run, and not after it. Changes nothing. */
bool output_file_check(const char *path, errmsg *err);
/* An old file is replaced in one step, so a full disk does not destroy it. It keeps its permissions. */
bool output_file_write(const char *path, const buf *text, errmsg *err);
