#include "common/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

static const char *log_role = "ballast";
static log_level log_lowest = LOG_LEVEL_INFO;

void log_setup(const char *role, log_level lowest) {
    log_role = role;
    log_lowest = lowest;
}

void log_line(log_level level, const char *format, ...) {
    static const char *const names[] = {"debug", "info", "warn", "error"};
    if (level < log_lowest) return;

    char text[1000], line[4 * sizeof text + 96];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);

    struct timespec now;
    struct tm utc;
    clock_gettime(CLOCK_REALTIME, &now);
    size_t n = strftime(line, sizeof line, "%FT%T", gmtime_r(&now.tv_sec, &utc));
    n += (size_t)snprintf(line + n, 64, ".%03ldZ %-5s %.24s: ", now.tv_nsec / 1000000, names[level], log_role);
    for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
        if (*c < 0x20 || *c == 0x7f)
            n += (size_t)snprintf(line + n, 5, "\\x%02x", *c);
        else
            line[n++] = (char)*c;
    }
    line[n++] = '\n';
    fwrite(line, 1, n, stderr);
}
