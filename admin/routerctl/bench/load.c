/* Keeps a fixed number of requests open. libcurl is driven by socket events, so an event costs the same however many
 * streams there are, and the program sleeps between them: it often shares its cores with the server. */
#include "admin/routerctl/bench/bench.h"
#include "admin/routerctl/terminal.h"
#include "common/util.h"

#include <event2/event.h>

typedef struct {
    const client *client;
    workload *workload;
    bench_run *run;
    struct event_base *base;
    struct event *timer;
    CURLM *multi;
    int n_started, n_finished;
    uint64_t start_ns;
} load;

static void start_requests(load *l) {
    while (l->n_started < l->run->n_requests && l->n_started - l->n_finished < l->run->concurrency) {
        completion *c = completion_new(l->client, workload_request(l->workload, l->n_started++));
        curl_easy_setopt(c->transfer, CURLOPT_TIMEOUT, (long)l->run->timeout_s);
        curl_easy_setopt(c->transfer, CURLOPT_NOSIGNAL, 1L); /* Saves two system calls for each event. */
        CHECK(!curl_multi_add_handle(l->multi, c->transfer));
    }
}

static void record(bench_run *run, completion *c, CURLcode code) {
    errmsg err;
    outcome result = completion_finish(c, code, &err);
    if (!result && (c->stats.n_output < 0 || c->stats.n_prompt < 0))
        result = fail(&err, OUTCOME_FAILED, "the server sent no usage, so its tokens cannot be counted");
    long version = 0;
    curl_easy_getinfo(c->transfer, CURLINFO_HTTP_VERSION, &version);
    run->used_http2 |= version == CURL_HTTP_VERSION_2_0;
    if (!result) {
        vec_push(&run->succeeded, c->stats);
    } else if (!run->n_failed++) {
        run->first_outcome = result;
        run->first_cause = err;
    }
}

static void advance(load *l, int fd, int ready) {
    int ignored;
    curl_multi_socket_action(l->multi, fd, ready, &ignored);
    for (const CURLMsg *message; (message = curl_multi_info_read(l->multi, &ignored)); l->n_finished++) {
        char *owner;
        curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &owner);
        completion *c = (completion *)owner;
        record(l->run, c, message->data.result);
        curl_multi_remove_handle(l->multi, c->transfer);
        completion_free(c);
    }
    start_requests(l);
    if (l->n_finished == l->run->n_requests) event_base_loopbreak(l->base);
}

static void on_ready(int fd, short what, void *l) {
    advance(l, fd, (what & EV_READ ? CURL_CSELECT_IN : 0) | (what & EV_WRITE ? CURL_CSELECT_OUT : 0));
}

static int watch_socket(CURL *transfer UNUSED, int fd, int wanted, void *context, void *old_watch) {
    load *l = context;
    if (old_watch) event_free(old_watch);
    if (wanted == CURL_POLL_REMOVE) return 0;
    short what = EV_PERSIST | (wanted & CURL_POLL_IN ? EV_READ : 0) | (wanted & CURL_POLL_OUT ? EV_WRITE : 0);
    struct event *watch = event_new(l->base, fd, what, on_ready, l);
    curl_multi_assign(l->multi, fd, watch);
    return event_add(watch, NULL);
}

static int set_timer(CURLM *multi UNUSED, long ms, void *context) {
    load *l = context;
    return ms < 0 ? event_del(l->timer) : event_add(l->timer, &(struct timeval){ms / 1000, ms % 1000 * 1000});
}

static void show_progress(int fd UNUSED, short what UNUSED, void *context) {
    const load *l = context;
    char line[128];
    snprintf(line, sizeof line, "%s: %d of %d done, %d failed, %.0f s", l->run->label, l->n_finished,
             l->run->n_requests, l->run->n_failed, (double)(clock_ns() - l->start_ns) / 1e9);
    terminal_progress(line);
}

void bench_load(const client *c, workload *w, bench_run *run) {
    load l = {.client = c, .workload = w, .run = run, .base = event_base_new(), .multi = curl_multi_init()};
    CHECK(l.base && l.multi);
    l.timer = event_new(l.base, CURL_SOCKET_TIMEOUT, 0, on_ready, &l);
    struct event *progress = event_new(l.base, -1, EV_PERSIST, show_progress, &l);
    event_add(progress, &(struct timeval){.tv_usec = 500000});
    curl_multi_setopt(l.multi, CURLMOPT_SOCKETFUNCTION, watch_socket);
    curl_multi_setopt(l.multi, CURLMOPT_SOCKETDATA, &l);
    curl_multi_setopt(l.multi, CURLMOPT_TIMERFUNCTION, set_timer);
    curl_multi_setopt(l.multi, CURLMOPT_TIMERDATA, &l);

    l.start_ns = clock_ns();
    show_progress(-1, 0, &l);
    start_requests(&l);
    event_base_dispatch(l.base);
    run->elapsed_ns = clock_ns() - l.start_ns;
    terminal_progress("");

    curl_multi_cleanup(l.multi);
    event_free(progress);
    event_free(l.timer);
    event_base_free(l.base);
}
