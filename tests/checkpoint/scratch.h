/* A temporary folder for one test, as its cmocka state. */
#pragma once

#include "common/error.h"
#include "common/mem.h"
#include "tests/test.h"

#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SCRATCH_TEST(name) cmocka_unit_test_setup_teardown(name, scratch_make, scratch_remove)

static inline int scratch_make(void **state) {
    return mkdtemp(*state = mem_strdup("/tmp/ballast-test-XXXXXX")) ? 0 : -1;
}

static inline int scratch_remove_entry(const char *path, const struct stat *info, int type, struct FTW *walk) {
    (void)info, (void)type, (void)walk;
    return remove(path);
}

static inline int scratch_remove(void **state) {
    int status = nftw(*state, scratch_remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    free(*state);
    return status;
}

/* Valid until the next call. */
static inline const char *scratch_path(const char *folder, const char *name) {
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return path;
}

static inline void scratch_write(const char *folder, const char *name, const void *data, size_t n_bytes) {
    remove(scratch_path(folder, name)); /* ext4 flushes a file that is overwritten, which is slow. */
    FILE *file = fopen(scratch_path(folder, name), "wb");
    assert_non_null(file);
    assert_int_equal(fwrite(data, 1, n_bytes, file), n_bytes);
    assert_int_equal(fclose(file), 0);
}

/* Turns ' into ", which keeps JSON in C strings readable. The caller frees it. */
static inline char *requote(const char *text) {
    char *copy = mem_strdup(text);
    for (char *c = copy; (c = strchr(c, '\''));) *c = '"';
    return copy;
}

static inline void scratch_json(const char *folder, const char *name, const char *text) {
    char *json = requote(text);
    scratch_write(folder, name, json, strlen(json));
    free(json);
}

static inline void assert_says(const errmsg *err, const char *part) {
    if (!strstr(err->text, part)) fail_msg("expected \"%s\" in \"%s\"", part, err->text);
}
