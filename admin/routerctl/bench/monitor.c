#include "admin/routerctl/bench/monitor.h"

#include <math.h>
#include <poll.h>
#include <pthread.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { FIRST_SAMPLE_MS = 20, SAMPLE_MS = 250 };

struct monitor {
    const client *client;
    pthread_t thread;
    int stop; /* An eventfd. */
    conditions seen;
};

/* Of the fullest pool, where there are several. */
static double read_headroom(const client *c) {
    static const char name[] = "vllm:kv_cache_usage_perc";
    double headroom = NAN;
    buf page = {0};
    errmsg ignored;
    char *rest = client_get_text(c, "/metrics", &page, &ignored) ? NULL : page.data;
    for (const char *line; (line = strsep(&rest, "\n"));) {
        const char *value = strrchr(line, ' ');
        if (value && !strncmp(line, name, sizeof name - 1)) headroom = fmin(headroom, 1 - strtod(value, NULL));
    }
    buf_free(&page);
    return headroom;
}

static void *sample(void *context) {
    monitor *m = context;
    bool has_metrics = true;
    for (int ms = FIRST_SAMPLE_MS; poll(&(struct pollfd){.fd = m->stop, .events = POLLIN}, 1, ms) < 1; ms = SAMPLE_MS) {
        if (client_is_local(m->client)) clock_range_widen(&m->seen.clocks, gpu_clocks_read());
        if (has_metrics) m->seen.lowest_headroom = fmin(m->seen.lowest_headroom, read_headroom(m->client));
        has_metrics = !isnan(m->seen.lowest_headroom);
    }
    return NULL;
}

monitor *monitor_start(const client *c) {
    if (client_is_local(c)) gpu_clocks_prepare();
    monitor *m = mem_zalloc(1, sizeof *m);
    *m = (monitor){.client = c, .stop = eventfd(0, EFD_CLOEXEC), .seen.lowest_headroom = NAN};
    CHECK(m->stop >= 0 && !pthread_create(&m->thread, NULL, sample, m));
    return m;
}

conditions monitor_finish(monitor *m) {
    CHECK(!eventfd_write(m->stop, 1) && !pthread_join(m->thread, NULL));
    conditions seen = m->seen;
    close(m->stop);
    free(m);
    return seen;
}
