#include "common/mem.h"

#include "common/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void *or_abort(void *memory) {
    if (memory) return memory;
    log_error("out of host memory");
    abort();
}

void *mem_zalloc(size_t n, size_t size) { return or_abort(calloc(n ? n : 1, size)); }

void *mem_resize(void *old, size_t n, size_t size) { return or_abort(reallocarray(old, n ? n : 1, size)); }

void *mem_copy(const void *data, size_t n_bytes) {
    char *copy = or_abort(malloc(n_bytes + 1));
    if (n_bytes) memcpy(copy, data, n_bytes);
    copy[n_bytes] = '\0';
    return copy;
}

char *mem_strdup(const char *text) { return mem_copy(text, strlen(text)); }

char *mem_printf(const char *format, ...) {
    char *text;
    va_list args;
    va_start(args, format);
    int n = vasprintf(&text, format, args);
    va_end(args);
    return or_abort(n < 0 ? NULL : text);
}
