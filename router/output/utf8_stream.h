/* Turns bytes that arrive in any pieces into valid UTF-8, in whole characters. Each maximal ill-formed part becomes
 * one U+FFFD, as Unicode recommends. A zeroed stream is ready. */
#pragma once

#include "common/buf.h"

#include <stdbool.h>

typedef struct {
    char held[4]; /* The start of a character that more bytes could complete. */
    uint8_t n_held;
} utf8_stream;

void utf8_stream_feed(utf8_stream *s, const char *bytes, size_t n, buf *out);
void utf8_stream_end(utf8_stream *s, buf *out);

bool utf8_stream_is_valid(const char *bytes, size_t n); /* Whether these bytes alone would pass unchanged. */
size_t utf8_stream_count(const char *bytes, size_t n);  /* How many characters begin in them. */
