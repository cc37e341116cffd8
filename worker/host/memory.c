#include "worker/host/memory.h"

#include "common/file.h"
#include "common/util.h"

#include <string.h>

typedef struct {
    const char *line; /* What precedes the path in /proc/self/cgroup. */
    const char *mount, *limit, *usage, *active_file, *inactive_file;
} cgroup_version;

static const cgroup_version versions[] = {
    {"\n0::", "/sys/fs/cgroup", "memory.max", "memory.current", "\nactive_file ", "\ninactive_file "},
    {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "\ntotal_active_file ",
     "\ntotal_inactive_file "},
};

/* What follows the key in a file, to the end of its line; NULL if there is no such file or key. */
static char *read_after(const char *folder, const char *name, const char *key) {
    char *path = mem_printf("%s/%s", folder, name), *value = NULL;
    buf text = {0};
    errmsg ignored;
    buf_putc(&text, '\n');
    const char *at = file_read(path, MIB, &text, &ignored) ? strstr(text.data, key) : NULL;
    if (at) value = mem_copy(at + strlen(key), strcspn(at + strlen(key), "\n"));
    buf_free(&text);
    free(path);
    return value;
}

static uint64_t read_number(const char *folder, const char *name, const char *key, uint64_t otherwise) {
    char *text = read_after(folder, name, key), *end = text;
    uint64_t n = text ? strtoull(text, &end, 10) : 0;
    if (end == text) n = otherwise;
    free(text);
    return n;
}

static uint64_t room_in(const cgroup_version *v, const char *folder) {
    uint64_t limit = read_number(folder, v->limit, "\n", UINT64_MAX), used = read_number(folder, v->usage, "\n", 0);
    used -= MIN(used, read_number(folder, "memory.stat", v->active_file, 0) +
                          read_number(folder, "memory.stat", v->inactive_file, 0));
    return limit - MIN(limit, used);
}

static uint64_t cgroup_room(const char *root, const cgroup_version *v) {
    char *path = read_after(root, "proc/self/cgroup", v->line);
    uint64_t room = UINT64_MAX;
    for (char *cut = path ? path + strlen(path) : NULL; cut; cut = strrchr(path, '/')) {
        *cut = '\0';
        char *folder = mem_printf("%s%s%s", root, v->mount, path);
        uint64_t here = room_in(v, folder);
        room = MIN(room, here);
        free(folder);
    }
    free(path);
    return room;
}

bool host_memory_available(const char *root, uint64_t *n_bytes, errmsg *err) {
    uint64_t kib = read_number(root, "proc/meminfo", "\nMemAvailable:", UINT64_MAX);
    if (kib == UINT64_MAX) return err_set(err, "cannot read MemAvailable from /proc/meminfo");
    *n_bytes = kib * KIB;
    for (size_t i = 0; i < COUNT_OF(versions); i++) {
        uint64_t room = cgroup_room(root, &versions[i]);
        *n_bytes = MIN(*n_bytes, room);
    }
    return true;
}
