/* What a client sends on one connection, in either protocol, against the HTTP server and the access rules.
 * Sections: the sizes of the pieces in which it arrives, a byte each and used in a cycle; the bytes.
 * An HTTP/1 connection must give the handler the same requests in pieces as it does at once. */
#include "router/api/access.h"
#include "router/http/internal.h"
#include "tests/fuzz/fuzz.h"

#include <event2/event.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MAX_INPUT_BYTES = 16 * KIB, MAX_HELD = 4, QUIET_TURNS = 3 };

static struct event_base *base;
static http_server *server;
static access_policy *policies[2];
static http_request *held[MAX_HELD];
static buf seen;

static void forget(void *slot) { *(http_request **)slot = NULL; }

static void note(http_request *request) {
    const buf *fields = &((exchange *)request)->fields;
    buf_printf(&seen, "%s %s %zu %zu\n", request->method, request->path, fields->len, request->body.len);
    if (fields->len) buf_add(&seen, fields->data, fields->len);
    if (request->body.len) buf_add(&seen, request->body.data, request->body.len);
}

static void hold(http_request *request) {
    for (int i = 0; i < MAX_HELD; i++)
        if (!held[i]) {
            held[i] = request;
            http_watch(request, forget, NULL, &held[i]);
            return;
        }
    http_abort(request);
}

/* The path's first letter chooses the answer. */
static void handle(void *context UNUSED, http_request *request) {
    note(request);
    api_error e;
    for (size_t i = 0; i < COUNT_OF(policies); i++) {
        if (access_answer_preflight(policies[i], ACCESS_CLIENT, request)) return;
        for (int level = ACCESS_CLIENT; level <= ACCESS_OPEN; level++) access_check(policies[i], level, request, &e);
    }
    int kind = *request->path ? request->path[1] : 0;
    if (kind == 'r') http_retire_connection(request);
    if (kind != 's' && kind != 'a' && kind != 'h') {
        http_respond(request, 200, "text/plain", NULL, request->body.data, request->body.len);
        return;
    }
    http_begin(request, 200, "text/event-stream", NULL);
    http_write(request, request->path, strlen(request->path));
    (kind == 's' ? http_end : kind == 'a' ? http_abort : hold)(request);
}

static void set_up(void) {
    errmsg err;
    http_config config = http_defaults();
    config.port = 0;
    config.max_body_bytes = config.max_header_bytes = KIB;
    config.max_streams = 2 * MAX_HELD;
    config.max_connections = 1;
    access_config rules = {.allowed_origins = {{"https://app.example"}, 1}};
    CHECK(policies[0] = access_new(&rules, config.host, &err));
    rules.api_keys.given = (option_list){{"key"}, 1};
    CHECK(policies[1] = access_new(&rules, config.host, &err));
    CHECK((base = event_base_new()) && (server = http_server_new(base, &config, handle, NULL, &err)));
}

/* Runs the server, and discards its output, until it has nothing more to say. */
static void settle(int client, int n_turns) {
    char discarded[16 * KIB];
    for (int n_quiet = 0; n_quiet < n_turns; n_quiet++) {
        event_base_loop(base, EVLOOP_NONBLOCK);
        while (recv(client, discarded, sizeof discarded, 0) > 0) n_quiet = -1;
    }
}

/* Returns what the handler saw. */
static buf converse(fuzz_bytes sizes, fuzz_bytes bytes) {
    int ends[2];
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends));
    server_adopt(server, ends[1], true);
    seen = (buf){0};
    for (size_t at = 0, i = 0, n; at < bytes.len; at += n, i++) {
        n = sizes.len ? MIN(bytes.len - at, 1u + (uint8_t)sizes.data[i % sizes.len]) : bytes.len;
        if (send(ends[0], bytes.data + at, n, MSG_NOSIGNAL) < 0) break;
        settle(ends[0], 1);
    }
    settle(ends[0], QUIET_TURNS);
    close(ends[0]);
    for (int i = 0; i < QUIET_TURNS; i++) event_base_loop(base, EVLOOP_NONBLOCK);
    CHECK(!server->n_conns && !server->receiving_bytes);
    for (int i = 0; i < MAX_HELD; i++) CHECK(!held[i]);
    return seen;
}

bool fuzz_one(fuzz_bytes input, errmsg *err) {
    if (!server) set_up();
    fuzz_bytes sizes = fuzz_next_section(&input), bytes = {input.data, MIN(input.len, MAX_INPUT_BYTES)};
    buf whole = converse((fuzz_bytes){0}, bytes), split = converse(sizes, bytes);
    /* What HTTP/2 allows next depends on what has been answered by then. */
    if (bytes.len < 4 || memcmp(bytes.data, "PRI ", 4) != 0)
        CHECK(whole.len == split.len && (!whole.len || !memcmp(whole.data, split.data, whole.len)));
    bool was_handled = whole.len && split.len;
    buf_free(&whole);
    buf_free(&split);
    return was_handled || err_set(err, "%s: no request reached the handler", fuzz_folder());
}
