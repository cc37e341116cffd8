#include "common/log.h"

#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <time.h>

static const char *log_role = "ballast";
static log_level log_lowest = LOG_LEVEL_INFO;

void log_setup(const char *role, log_level lowest) {
    log_role = role;
    log_lowest = lowest;
}

/* U+0080 to U+009F. Terminals read U+009B as ESC [, and some log readers take U+0085 for a line break. */
static bool is_c1_control(const unsigned char *c) { return c[0] == 0xc2 && c[1] >= 0x80 && c[1] <= 0x9f; }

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
    for (const unsigned char *first = (const unsigned char *)text, *c = first; *c; c++) {
        if (*c < 0x20 || *c == 0x7f || is_c1_control(c) || (c > first && is_c1_control(c - 1)))
            n += (size_t)snprintf(line + n, 5, "\\x%02x", *c);
        else
            line[n++] = (char)*c;
    }
    line[n++] = '\n';
    fwrite(line, 1, n, stderr);
}
