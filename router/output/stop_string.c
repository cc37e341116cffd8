#include "router/output/stop_string.h"

#include "common/mem.h"

#include <stdlib.h>

stop_string stop_string_make(const char *text, size_t len) {
    stop_string stop = {mem_copy(text, len), (uint16_t)len, mem_zalloc(len + 1, sizeof *stop.border)};
    for (size_t i = 1; i < len; i++) stop.border[i + 1] = stop_string_advance(&stop, stop.border[i], text[i]);
    return stop;
}

void stop_string_free(stop_string *stop) {
    free(stop->text);
    free(stop->border);
}
