/* The thread pool, and the default number of threads. */
#include "common/mem.h"
#include "common/util.h"
#include "kernels/cpu/cores.h"
#include "kernels/cpu/pool.h"
#include "tests/test.h"

#include <ftw.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MOST_TASKS = 40 };

static void count_run(const void *job, int task, int thread) {
    (void)thread;
    ((int *)job)[task]++;
}

TEST(every_task_runs_once) {
    errmsg err;
    uint64_t rng = 1;
    for (int n_threads = 1; n_threads <= 5; n_threads++) {
        pool *p = pool_new(n_threads, &err);
        for (int job = 0; job < 5000; job++) {
            int runs[MOST_TASKS] = {0}, n_tasks = (int)rng_below(&rng, MOST_TASKS);
            if (job % 500 == 0) usleep(1000); /* Lets the threads fall asleep. */
            pool_run(p, count_run, runs, n_tasks);
            for (int i = 0; i < MOST_TASKS; i++) assert_int_equal(runs[i], i < n_tasks);
        }
        pool_free(p);
    }
}

static void stall_in_the_first(const void *job, int task, int thread) {
    (void)thread;
    atomic_int *n_done = (atomic_int *)job;
    while (task == 0 && *n_done < MOST_TASKS - 1) usleep(100);
    ++*n_done;
}

TEST(others_take_the_tasks_of_a_stalled_thread_and_then_sleep) {
    errmsg err;
    pool *p = pool_new(3, &err);
    usleep(5000);
    atomic_int n_done = 0;
    pool_run(p, stall_in_the_first, &n_done, MOST_TASKS);
    assert_int_equal(n_done, MOST_TASKS);
    clock_t before = clock();
    usleep(200000);
    assert_in_range(clock() - before, 0, CLOCKS_PER_SEC / 20);
    pool_free(p);
}

static void put_file(const char *root, const char *name, const char *text) {
    char *path = mem_printf("%s/%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = 0;
        mkdir(path, 0700);
    }
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    fputs(text, file);
    fclose(file);
    free(path);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk) {
    (void)status, (void)type, (void)walk;
    return remove(path);
}

TEST(the_default_counts_cores_and_obeys_quotas) {
    char root[] = "/tmp/ballast-cores-XXXXXX";
    assert_non_null(mkdtemp(root));
    cpu_set_t allowed;
    CPU_ZERO(&allowed);
    for (int cpu = 2; cpu < 10; cpu++) CPU_SET(cpu, &allowed);
    assert_int_equal(cores_usable(&allowed, root), 8);

    put_file(root, "sys/devices/system/cpu/cpu2/topology/thread_siblings_list", "0,2\n");
    put_file(root, "sys/devices/system/cpu/cpu5/topology/thread_siblings_list", "4-5\n");
    put_file(root, "proc/self/cgroup", "3:cpuset:/other\n2:cpu,cpuacct:/job\n0::/pod/box\n");
    put_file(root, "sys/fs/cgroup/pod/box/cpu.max", "max 100000\n");
    put_file(root, "sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "-1\n");
    put_file(root, "sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000\n");
    assert_int_equal(cores_usable(&allowed, root), 7);
    put_file(root, "sys/fs/cgroup/pod/cpu.max", "450000 100000\n");
    assert_int_equal(cores_usable(&allowed, root), 4);
    put_file(root, "sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "300000\n");
    assert_int_equal(cores_usable(&allowed, root), 3);
    put_file(root, "sys/fs/cgroup/cpu.max", "50000 100000\n");
    assert_int_equal(cores_usable(&allowed, root), 1);
    nftw(root, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_task_runs_once),
                                       cmocka_unit_test(others_take_the_tasks_of_a_stalled_thread_and_then_sleep),
                                       cmocka_unit_test(the_default_counts_cores_and_obeys_quotas)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
