#include "admin/routerctl/bench/monitor.h"

#include "admin/routerctl/bench/scrape.h"

#include <math.h>
#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { FIRST_SAMPLE_MS = 20, SAMPLE_MS = 250 };

struct monitor {
    const client *client;
    bool has_headroom;
    pthread_t thread;
    int stop; /* An eventfd. */
    conditions seen;
};

static void *sample(void *context) {
    monitor *m = context;
    for (int ms = FIRST_SAMPLE_MS; poll(&(struct pollfd){.fd = m->stop, .events = POLLIN}, 1, ms) < 1; ms = SAMPLE_MS) {
        if (client_is_local(m->client)) clock_range_widen(&m->seen.clocks, gpu_clocks_read());
        if (m->has_headroom) m->seen.lowest_headroom = fmin(m->seen.lowest_headroom, scrape_read(m->client).headroom);
    }
    return NULL;
}

monitor *monitor_start(const client *c, bool has_headroom) {
    if (client_is_local(c)) gpu_clocks_prepare();
    monitor *m = mem_zalloc(1, sizeof *m);
    *m = (monitor){
        .client = c, .has_headroom = has_headroom, .stop = eventfd(0, EFD_CLOEXEC), .seen.lowest_headroom = NAN};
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
