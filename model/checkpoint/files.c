#include "model/checkpoint/files.h"

#include "common/file.h"
#include "common/util.h"

#include <string.h>

#define MAX_TEXT_BYTES (256 * MIB)

static bool starts_with(const void *data, size_t n_bytes, const char *prefix) {
    return n_bytes >= strlen(prefix) && memcmp(data, prefix, strlen(prefix)) == 0;
}

bool files_check_not_pointer(const void *data, size_t n_bytes, errmsg *err) {
    if (!starts_with(data, n_bytes, "version https://git-lfs")) return true;
    return err_set(err, "this is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder");
}

bool files_read_text(const char *folder, const char *name, buf *text, errmsg *err) {
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    char *path = mem_printf("%s/%s", folder, name);
    bool ok = !file_exists(path) || file_read(path, MAX_TEXT_BYTES, text, err);
    if (ok && !files_check_not_pointer(text->data, text->len, err)) ok = err_prefix(err, "%s", path);
    if (ok && text->len && memchr(text->data, '\0', text->len))
        ok = err_set(err, "%s: this is not UTF-8 text; if it is UTF-16, save it as UTF-8", path);
    if (!ok) buf_free(text);
    if (starts_with(text->data, text->len, byte_order_mark)) buf_drop(text, strlen(byte_order_mark));
    free(path);
    return ok;
}

bool files_read_object(const char *folder, const char *name, json_t **object, errmsg *err) {
    *object = NULL;
    buf text = {0};
    if (!files_read_text(folder, name, &text, err)) return false;
    if (!text.data) return true;

    json_error_t why;
    json_t *value = json_loadb(text.data, text.len, JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL, &why);
    buf_free(&text);
    if (!value) return err_set(err, "%s/%s: line %d: not valid JSON: %s", folder, name, why.line, why.text);
    if (!json_is_object(value)) {
        json_decref(value);
        return err_set(err, "%s/%s: not a JSON object", folder, name);
    }
    *object = value;
    return true;
}
