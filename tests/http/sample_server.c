/* The HTTP server alone, for outside clients and for timing. Prints its port, and stops gracefully on SIGTERM.
 *
 *   /echo      the request's body
 *   /abort     one event, then a broken transport
 *   /events/N  N events of 200 bytes, one in each turn of the loop, as a worker's steps would give them
 *
 * On exit it prints the events sent per second of its own CPU time. For example, over 1,000 streams:
 *   h2load -n 1000 -c 1 -m 1000 http://127.0.0.1:PORT/events/1000 */
#include "common/util.h"
#include "router/http/http.h"

#include <event2/event.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    http_request *request;
    long n_left;
} stream;

static http_server *server;
static char sample_event[200];
static double n_events;

static void send_event(void *context) {
    stream *s = context;
    if (s->n_left-- > 0) {
        http_write(s->request, sample_event, sizeof sample_event);
        n_events++;
    } else {
        http_end(s->request);
        free(s);
    }
}

static void handle(void *context UNUSED, http_request *request) {
    if (!strncmp(request->path, "/events/", strlen("/events/"))) {
        stream *s = mem_zalloc(1, sizeof *s);
        *s = (stream){request, strtol(request->path + strlen("/events/"), NULL, 10)};
        http_watch(request, free, send_event, s);
        http_begin(request, 200, "text/event-stream", NULL);
        send_event(s);
    } else if (!strcmp(request->path, "/abort")) {
        http_begin(request, 200, "text/event-stream", NULL);
        http_write(request, sample_event, sizeof sample_event);
        http_abort(request);
    } else {
        http_respond(request, 200, "text/plain", NULL, request->body.data, request->body.len);
    }
}

static void stop_loop(void *base) { event_base_loopbreak(base); }

static void on_signal(int number UNUSED, short what UNUSED, void *base) {
    http_server_shutdown(server, stop_loop, base);
}

int main(void) {
    memset(sample_event, 'x', sizeof sample_event);
    struct event_base *base = event_base_new();
    http_config config = http_defaults();
    config.port = 0;
    errmsg err;
    if (!(server = http_server_new(base, &config, handle, NULL, &err))) {
        fprintf(stderr, "%s\n", err.text);
        return 1;
    }
    struct event *terminate = evsignal_new(base, SIGTERM, on_signal, base);
    event_add(terminate, NULL);
    printf("%d\n", http_server_port(server));
    fflush(stdout);
    event_base_dispatch(base);
    printf("%.0f events, %.0f per CPU second\n", n_events, n_events * CLOCKS_PER_SEC / (double)clock());
    event_free(terminate);
    http_server_free(server);
    event_base_free(base);
    return 0;
}
