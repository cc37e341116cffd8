#include "tests/http/rig.h"

#include <event2/event.h>
#include <jansson.h>
#include <string.h>
#include <unistd.h>

test_rig rig;
char pattern[BIG_BYTES];

static void on_gone(void *context) {
    held *h = context;
    http_write(h->request, "ignored", 7);
    http_end(h->request);
    h->request = NULL;
    h->n_gone++;
}

static void on_drained(void *context) {
    held *h = context;
    assert_int_equal(http_unsent(h->request), 0);
    h->n_drained++;
}

static void show(http_request *request) {
    const char *tag = http_request_header(request, "x-tag");
    char *text = mem_printf("%s %s [%s] [%s]%s", request->method, request->path, tag ? tag : "none",
                            request->body.len ? request->body.data : "", request->from_loopback ? "" : " remote");
    http_respond(request, 200, "text/plain", NULL, text, strlen(text));
    free(text);
}

static void handle(void *context UNUSED, http_request *request) {
    rig.n_handled++;
    if (!strcmp(request->path, "/echo")) {
        buf body = request->body;
        request->body = (buf){0};
        http_respond(request, 200, NULL, NULL, body.data, body.len);
        buf_free(&body);
    } else if (!strcmp(request->path, "/big")) {
        http_respond(request, 200, NULL, NULL, pattern, sizeof pattern);
    } else if (!strcmp(request->path, "/show")) {
        show(request);
    } else {
        held *h = mem_zalloc(1, sizeof *h);
        h->request = request;
        http_watch(request, on_gone, on_drained, h);
        vec_push(&rig.held, h);
    }
}

static int rig_open(bool h2) {
    uint64_t seed = 1;
    for (size_t i = pattern[0] ? sizeof pattern : 0; i < sizeof pattern; i++)
        pattern[i] = (char)('a' + rng_below(&seed, 26));
    rig = (test_rig){.base = event_base_new(), .config = http_defaults(), .h2 = h2};
    rig.config.port = 0;
    return 0;
}

int rig_open_h1(void **state UNUSED) { return rig_open(false); }

int rig_open_h2(void **state UNUSED) { return rig_open(true); }

/* Every test also shows that the server's books return to zero once its clients have left. */
int rig_close(void **state UNUSED) {
    while (rig.clients.n) client_free(rig.clients.at[--rig.clients.n]);
    if (rig.server) {
        WAIT(!http_server_connections(rig.server));
        assert_int_equal(rig.server->receiving_bytes, 0);
    }
    http_server_free(rig.server);
    event_base_free(rig.base);
    for (size_t i = 0; i < rig.held.n; i++) free(rig.held.at[i]);
    free(rig.held.at);
    free(rig.clients.at);
    return 0;
}

client *rig_connect_to(const char *host) {
    errmsg err;
    if (!rig.server && !(rig.server = http_server_new(rig.base, &rig.config, handle, NULL, &err)))
        fail_msg("%s", err.text);
    client *c = client_new(host, http_server_port(rig.server), rig.h2);
    vec_push(&rig.clients, c);
    return c;
}

client *rig_connect(void) { return rig_connect_to("127.0.0.1"); }

void rig_turn(void) {
    for (size_t i = 0; i < rig.clients.n; i++) client_turn(rig.clients.at[i]);
    event_base_loop(rig.base, EVLOOP_NONBLOCK | EVLOOP_ONCE);
    usleep(20);
}

void rig_run_ms(int ms) {
    uint64_t end_ns = clock_ns() + (uint64_t)ms * MS_NS;
    while (clock_ns() < end_ns) rig_turn();
}

held *rig_hold(client *c, reply **r) {
    size_t n = rig.held.n;
    *r = client_ask(c, (query){.target = "/hold"});
    WAIT(rig.held.n > n);
    return rig.held.at[n];
}

void expect_reply(reply *r, int status, const char *body) {
    WAIT(r->whole || r->cut);
    assert_true(r->whole);
    assert_int_equal(r->status, status);
    if (body) assert_string_equal(r->body.len ? r->body.data : "", body);
}

void expect_header(const reply *r, const char *line) {
    if (!strstr(r->headers.data, line)) fail_msg("no '%s' among\n%s", line, r->headers.data);
}

void expect_refusal(reply *r, int status, const char *code) {
    expect_reply(r, status, NULL);
    expect_header(r, "content-type: application/json\n");
    if (status == 503) expect_header(r, "retry-after: 1\n");
    json_t *body = json_loads(r->body.data, 0, NULL);
    const char *message, *type, *given_code;
    assert_int_equal(json_unpack(body, "{s:{s:s,s:s,s:n,s:s}}", "error", "message", &message, "type", &type, "param",
                                 "code", &given_code),
                     0);
    assert_string_equal(given_code, code);
    json_decref(body);
}
