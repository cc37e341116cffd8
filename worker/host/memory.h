/* How much memory this process can still take. */
#pragma once

#include "common/error.h"

#include <stdint.h>

/* The least of MemAvailable and the room under each enclosing cgroup's limit, with file pages counted as free.
 * root is put before /proc and /sys: "" for this machine. */
bool host_memory_available(const char *root, uint64_t *n_bytes, errmsg *err);
