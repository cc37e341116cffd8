#include "common/buf.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

char *buf_room(buf *b, size_t n) {
    b->data = vec_grow(b->data, &b->cap, b->len + n + 1, 1);
    return b->data + b->len;
}

void buf_add(buf *b, const void *data, size_t n) {
    char *end = buf_room(b, n);
    if (n) memcpy(end, data, n);
    end[n] = '\0';
    b->len += n;
}

void buf_puts(buf *b, const char *text) { buf_add(b, text, strlen(text)); }

void buf_putc(buf *b, char c) { buf_add(b, &c, 1); }

void buf_printf(buf *b, const char *format, ...) {
    va_list args, again;
    va_start(args, format);
    va_copy(again, args);
    char *end = buf_room(b, 64);
    size_t room = b->cap - b->len, n = (size_t)vsnprintf(end, room, format, args);
    if (n >= room) vsnprintf(buf_room(b, n), n + 1, format, again);
    b->len += n;
    va_end(again);
    va_end(args);
}

void buf_truncate(buf *b, size_t len) {
    if (len >= b->len) return;
    b->data[b->len = len] = '\0';
}

void buf_drop(buf *b, size_t n) {
    if (!n) return;
    memmove(b->data, b->data + n, b->len - n);
    buf_truncate(b, b->len - n);
}

void buf_free(buf *b) {
    free(b->data);
    *b = (buf){0};
}
