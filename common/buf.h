/* Growable arrays. A zeroed one is empty and ready. */
#pragma once

#include "common/mem.h"

#include <stdint.h>
#include <stdlib.h>

/* Bytes. Once anything is added, data[len] is NUL. */
typedef struct {
    char *data;
    size_t len, cap;
} buf;

char *buf_room(buf *b, size_t n); /* Space for n more bytes and a NUL, at data + len. The caller advances len. */
void buf_add(buf *b, const void *data, size_t n);
void buf_puts(buf *b, const char *text);
void buf_putc(buf *b, char c);
void buf_printf(buf *b, const char *format, ...) __attribute__((format(printf, 2, 3)));
void buf_truncate(buf *b, size_t len);
void buf_drop(buf *b, size_t n); /* Removes the first n bytes. */
void buf_free(buf *b);           /* Leaves it empty and ready. */

/* Any other element type. Release with free(v.at). */
#define VEC(type)                                                                                                      \
    struct {                                                                                                           \
        type *at; /* NOLINT(bugprone-macro-parentheses): a type */                                                     \
        size_t n, cap;                                                                                                 \
    }
#define vec_reserve(v, more) ((v)->at = vec_grow((v)->at, &(v)->cap, (v)->n + (more), sizeof *(v)->at))
#define vec_push(v, ...) (vec_reserve(v, 1), (v)->at[(v)->n++] = (__VA_ARGS__))

static inline void *vec_grow(void *at, size_t *cap, size_t need, size_t size) {
    if (at && need <= *cap) return at;
    *cap = need > 2 * *cap ? need : 2 * *cap;
    return mem_resize(at, *cap, size);
}

typedef VEC(uint32_t) id_vec;
