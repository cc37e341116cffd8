#include "router/output/utf8_stream.h"

static const char replacement[] = "\xef\xbf\xbd";

/* 0 for a byte that starts no character. */
static size_t length_from_lead(uint8_t lead) {
    if (lead < 0x80) return 1;
    if (lead < 0xc2 || lead > 0xf4) return 0;
    return lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
}

/* The second byte's narrower ranges exclude overlong forms, surrogates and all above U+10FFFF. */
static bool continues(uint8_t lead, size_t index, uint8_t byte) {
    uint8_t low = 0x80, high = 0xbf;
    if (index == 1) {
        low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : low;
        high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : high;
    }
    return byte >= low && byte <= high;
}

void utf8_stream_end(utf8_stream *s, buf *out) {
    if (s->n_held) buf_puts(out, replacement);
    s->n_held = 0;
}

void utf8_stream_feed(utf8_stream *s, const char *bytes, size_t n, buf *out) {
    if (!s->n_held && n && utf8_stream_is_valid(bytes, n)) {
        buf_add(out, bytes, n);
        return;
    }
    for (size_t i = 0; i < n; i++) {
        if (s->n_held && !continues(s->held[0], s->n_held, bytes[i])) utf8_stream_end(s, out);
        s->held[s->n_held++] = bytes[i];
        size_t length = length_from_lead(s->held[0]);
        if (!length) {
            utf8_stream_end(s, out);
        } else if (s->n_held == length) {
            buf_add(out, s->held, length);
            s->n_held = 0;
        }
    }
}

bool utf8_stream_is_valid(const char *bytes, size_t n) {
    for (size_t at = 0, length; at < n; at += length) {
        length = length_from_lead(bytes[at]);
        if (!length || length > n - at) return false;
        for (size_t i = 1; i < length; i++)
            if (!continues(bytes[at], i, bytes[at + i])) return false;
    }
    return true;
}

size_t utf8_stream_count(const char *bytes, size_t n) {
    size_t count = 0;
    for (size_t i = 0; i < n; i++) count += (bytes[i] & 0xc0) != 0x80;
    return count;
}
