#include "common/error.h"

#include "common/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

bool err_set(errmsg *err, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(err->text, sizeof err->text, format, args);
    va_end(args);
    return false;
}

bool err_prefix(errmsg *err, const char *format, ...) {
    errmsg prefix, cause = *err;
    va_list args;
    va_start(args, format);
    vsnprintf(prefix.text, sizeof prefix.text, format, args);
    va_end(args);
    return err_set(err, "%s: %s", prefix.text, cause.text);
}

void check_failed(const char *condition, const char *file, int line) {
    log_error("bug: %s does not hold at %s:%d", condition, file, line);
    abort();
}
