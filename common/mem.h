/* Host allocation for objects whose size a stated limit already bounds. Running out of memory here aborts;
 * weights, the page pool and scratch come from the device, after the budget is checked. Release with free(). */
#pragma once

#include <stddef.h>

void *mem_zalloc(size_t n, size_t size) __attribute__((malloc, returns_nonnull));
void *mem_resize(void *old, size_t n, size_t size) __attribute__((returns_nonnull));
void *mem_copy(const void *data, size_t n_bytes) __attribute__((malloc, returns_nonnull)); /* Adds a NUL. */
char *mem_strdup(const char *text) __attribute__((malloc, returns_nonnull));
char *mem_printf(const char *format, ...) __attribute__((malloc, returns_nonnull, format(printf, 1, 2)));
