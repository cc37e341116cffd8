#include "admin/routerctl/output_file.h"

#include <errno.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static bool cannot_write(const char *path, int code, errmsg *err) {
    return err_set(err, "cannot write %s: %s", path, strerror(code));
}

bool output_file_check(const char *path, errmsg *err) {
    struct stat info;
    bool exists = !stat(path, &info);
    if (exists && S_ISDIR(info.st_mode)) return cannot_write(path, EISDIR, err);
    char *copy = mem_strdup(path);
    bool ok = !access(exists || !*path ? path : dirname(copy), W_OK) || cannot_write(path, errno, err);
    free(copy);
    return ok;
}

bool output_file_write(const char *path, const buf *text, errmsg *err) {
    FILE *file = fopen(path, "we");
    if (!file) return cannot_write(path, errno, err);
    bool written = fwrite(text->data, 1, text->len, file) == text->len;
    return (!fclose(file) && written) || cannot_write(path, errno, err);
}
