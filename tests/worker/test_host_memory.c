/* Available memory, read from made-up /proc and /sys trees. */
#include "common/util.h"
#include "tests/checkpoint/scratch.h"
#include "worker/host/memory.h"

#include <sys/stat.h>

#define V2 "sys/fs/cgroup"
#define V1 "sys/fs/cgroup/memory"

enum { HOST_BYTES = 1000 * 1024 };

static void put(const char *root, const char *name, const char *text) {
    char *path = mem_strdup(name);
    for (char *slash = path; (slash = strchr(slash, '/')); *slash++ = '/') {
        *slash = '\0';
        mkdir(scratch_path(root, path), 0700);
    }
    free(path);
    scratch_write(root, name, text, strlen(text));
}

static uint64_t available(const char *root) {
    put(root, "proc/meminfo", "MemTotal:  4000 kB\nMemFree:  10 kB\nMemAvailable:    1000 kB\n");
    uint64_t n_bytes = 0;
    errmsg err;
    assert_true(host_memory_available(root, &n_bytes, &err));
    return n_bytes;
}

TEST(without_a_lower_limit_the_host_decides) {
    assert_int_equal(available(*state), HOST_BYTES);
    put(*state, "proc/self/cgroup", "5:memory:/\n0::/job\n");
    put(*state, V2 "/job/memory.max", "max\n");
    put(*state, V2 "/job/memory.current", "500000\n");
    put(*state, V1 "/memory.limit_in_bytes", "9223372036854771712\n");
    assert_int_equal(available(*state), HOST_BYTES);
}

TEST(a_container_sees_its_own_limit_with_file_pages_free) {
    put(*state, "proc/self/cgroup", "0::/\n");
    put(*state, V2 "/memory.max", "9000\n");
    put(*state, V2 "/memory.current", "8000\n");
    assert_int_equal(available(*state), 1000);
    put(*state, V2 "/memory.stat", "anon 1000\nfile 7000\nshmem 2700\ninactive_file 4000\nactive_file 300\n");
    assert_int_equal(available(*state), 5300);
}

TEST(the_tightest_enclosing_group_decides) {
    put(*state, "proc/self/cgroup", "0::/pod/box/job\n");
    put(*state, V2 "/other/memory.max", "1\n");
    put(*state, V2 "/pod/box/job/memory.max", "5000\n");
    put(*state, V2 "/pod/box/memory.max", "max\n");
    put(*state, V2 "/pod/memory.max", "9000\n");
    assert_int_equal(available(*state), 5000);
    put(*state, V2 "/pod/memory.current", "7000\n");
    assert_int_equal(available(*state), 2000);
    put(*state, V2 "/pod/memory.current", "9001\n");
    assert_int_equal(available(*state), 0);
}

/* Docker names the host's path, and mounts the container's own group as the root. */
TEST(version_one_counts_the_whole_hierarchy) {
    put(*state, "proc/self/cgroup", "10:cpu,cpuacct:/else\n9:memory:/docker/abc\n0::/\n");
    put(*state, V1 "/memory.limit_in_bytes", "9000\n");
    put(*state, V1 "/memory.usage_in_bytes", "8000\n");
    put(*state, V1 "/memory.stat", "inactive_file 1\nactive_file 2\ntotal_inactive_file 4000\ntotal_active_file 300\n");
    assert_int_equal(available(*state), 5300);
    put(*state, V1 "/docker/abc/memory.limit_in_bytes", "700\n");
    assert_int_equal(available(*state), 700);
}

TEST(no_meminfo_is_an_error) {
    uint64_t n_bytes;
    errmsg err;
    assert_false(host_memory_available(*state, &n_bytes, &err));
    assert_says(&err, "MemAvailable");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(without_a_lower_limit_the_host_decides),
        SCRATCH_TEST(a_container_sees_its_own_limit_with_file_pages_free),
        SCRATCH_TEST(the_tightest_enclosing_group_decides),
        SCRATCH_TEST(version_one_counts_the_whole_hierarchy),
        SCRATCH_TEST(no_meminfo_is_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
