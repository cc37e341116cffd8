#include "tests/http/client.h"

#include "common/error.h"
#include "common/util.h"

#include <errno.h>
#include <llhttp.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <nghttp2/nghttp2.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static reply *parsing(const llhttp_t *parser) {
    const client *c = parser->data;
    CHECK(c->n_parsed < c->replies.n);
    return c->replies.at[c->n_parsed];
}

static int h1_header_text(llhttp_t *parser, const char *data, size_t n) {
    buf_add(&parsing(parser)->headers, data, n);
    return 0;
}

static int h1_name_end(llhttp_t *parser) { return h1_header_text(parser, ": ", 2); }

static int h1_value_end(llhttp_t *parser) { return h1_header_text(parser, "\n", 1); }

static int h1_headers_end(llhttp_t *parser) { return parsing(parser)->is_head; }

static int h1_body(llhttp_t *parser, const char *data, size_t n) {
    parsing(parser)->status = parser->status_code;
    buf_add(&parsing(parser)->body, data, n);
    return 0;
}

static int h1_message_end(llhttp_t *parser) {
    reply *r = parsing(parser);
    r->status = parser->status_code;
    r->continued |= r->status == 100;
    r->whole = r->status != 100;
    ((client *)parser->data)->n_parsed += r->whole;
    return 0;
}

static int h2_header(nghttp2_session *ng, const nghttp2_frame *frame, const uint8_t *name, size_t name_len UNUSED,
                     const uint8_t *value, size_t value_len UNUSED, uint8_t flags UNUSED, void *context UNUSED) {
    reply *r = nghttp2_session_get_stream_user_data(ng, frame->hd.stream_id);
    if (!strcmp((const char *)name, ":status")) r->status = atoi((const char *)value);
    r->continued |= r->status == 100;
    buf_printf(&r->headers, "%s: %s\n", name, value);
    return 0;
}

static int h2_data(nghttp2_session *ng, uint8_t flags UNUSED, int32_t id, const uint8_t *data, size_t n,
                   void *context UNUSED) {
    buf_add(&((reply *)nghttp2_session_get_stream_user_data(ng, id))->body, data, n);
    return 0;
}

static int h2_frame(nghttp2_session *ng, const nghttp2_frame *frame, void *c) {
    reply *r = nghttp2_session_get_stream_user_data(ng, frame->hd.stream_id);
    if (frame->hd.type == NGHTTP2_GOAWAY) ((client *)c)->saw_goaway = true;
    if (r && frame->hd.flags & NGHTTP2_FLAG_END_STREAM) r->whole = true;
    return 0;
}

static int h2_stream_end(nghttp2_session *ng, int32_t id, uint32_t error UNUSED, void *context UNUSED) {
    reply *r = nghttp2_session_get_stream_user_data(ng, id);
    r->cut = !r->whole;
    return 0;
}

static ssize_t h2_upload(nghttp2_session *ng UNUSED, int32_t id UNUSED, uint8_t *to, size_t room, uint32_t *flags,
                         nghttp2_data_source *source, void *context UNUSED) {
    reply *r = source->ptr;
    size_t n = MIN(room, r->upload.len - r->n_uploaded);
    memcpy(to, r->upload.data + r->n_uploaded, n);
    r->n_uploaded += n;
    if (r->n_uploaded == r->upload.len) *flags |= NGHTTP2_DATA_FLAG_EOF;
    return (ssize_t)n;
}

static void start_session(client *c) {
    if (!c->h2) {
        static const llhttp_settings_t settings = {
            .on_header_field = h1_header_text,
            .on_header_value = h1_header_text,
            .on_header_field_complete = h1_name_end,
            .on_header_value_complete = h1_value_end,
            .on_headers_complete = h1_headers_end,
            .on_body = h1_body,
            .on_message_complete = h1_message_end,
        };
        llhttp_t *parser = c->session = mem_zalloc(1, sizeof *parser);
        llhttp_init(parser, HTTP_RESPONSE, &settings);
        parser->data = c;
        return;
    }
    nghttp2_session_callbacks *callbacks;
    nghttp2_session_callbacks_new(&callbacks);
    nghttp2_session_callbacks_set_on_header_callback(callbacks, h2_header);
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, h2_data);
    nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks, h2_frame);
    nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, h2_stream_end);
    nghttp2_session_client_new((nghttp2_session **)&c->session, callbacks, c);
    nghttp2_session_callbacks_del(callbacks);
    client_set_window(c, 1 << 30);
    nghttp2_session_set_local_window_size(c->session, 0, 0, 1 << 30);
}

client *client_new(const char *host, int port, bool h2) {
    char service[16];
    snprintf(service, sizeof service, "%d", port);
    struct addrinfo *address;
    CHECK(!getaddrinfo(host, service, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &address));
    client *c = mem_zalloc(1, sizeof *c);
    *c = (client){.fd = socket(address->ai_family, SOCK_STREAM, 0), .h2 = h2, .step = SIZE_MAX, .budget = SIZE_MAX};
    setsockopt(c->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    c->closed = connect(c->fd, address->ai_addr, address->ai_addrlen) != 0;
    freeaddrinfo(address);
    start_session(c);
    return c;
}

void client_hang_up(client *c) {
    if (c->fd >= 0) close(c->fd);
    c->fd = -1;
    c->closed = true;
}

void client_free(client *c) {
    client_hang_up(c);
    if (c->h2)
        nghttp2_session_del(c->session);
    else
        free(c->session);
    for (size_t i = 0; i < c->replies.n; i++) {
        buf_free(&c->replies.at[i]->headers);
        buf_free(&c->replies.at[i]->body);
        buf_free(&c->replies.at[i]->upload);
        free(c->replies.at[i]);
    }
    free(c->replies.at);
    buf_free(&c->wire);
    free(c);
}

static void receive(client *c) {
    static char data[1 << 20];
    ssize_t n = recv(c->fd, data, sizeof data, MSG_DONTWAIT);
    if (n > 0 && c->h2) CHECK(nghttp2_session_mem_recv(c->session, (uint8_t *)data, (size_t)n) == n);
    if (n > 0 && !c->h2) CHECK(llhttp_execute(c->session, data, (size_t)n) == HPE_OK);
    if (n > 0 || (n < 0 && errno == EAGAIN)) return;
    c->closed = true;
    c->was_reset |= n < 0;
    if (!c->h2 && !c->was_reset) llhttp_finish(c->session);
    for (size_t i = 0; i < c->replies.n; i++) c->replies.at[i]->cut = !c->replies.at[i]->whole;
}

void client_turn(client *c) {
    if (c->closed) return;
    const uint8_t *frame;
    for (ssize_t n; c->h2 && (n = nghttp2_session_mem_send(c->session, &frame)) > 0;)
        buf_add(&c->wire, frame, (size_t)n);
    size_t n = MIN(c->wire.len, MIN(c->step, c->budget));
    ssize_t sent = n ? send(c->fd, c->wire.data, n, MSG_DONTWAIT | MSG_NOSIGNAL) : 0;
    c->was_reset |= sent < 0 && errno != EAGAIN;
    if (sent > 0) {
        buf_drop(&c->wire, (size_t)sent);
        c->budget -= (size_t)sent;
    }
    if (!c->deaf) receive(c);
}

reply *client_ask_raw(client *c, const char *text) {
    reply *r = mem_zalloc(1, sizeof *r);
    vec_push(&c->replies, r);
    buf_puts(&c->wire, text);
    return r;
}

static void h1_ask(client *c, const query *q) {
    buf_printf(&c->wire, "%s %s HTTP/1.1\r\nHost: test\r\n", q->method, q->target);
    if (q->name) buf_printf(&c->wire, "%s: %s\r\n", q->name, q->value);
    if (q->unsized)
        buf_printf(&c->wire, "Transfer-Encoding: chunked\r\n\r\n%zx\r\n", q->n_body);
    else
        buf_printf(&c->wire, "Content-Length: %zu\r\n\r\n", q->n_body);
    buf_add(&c->wire, q->body, q->n_body);
    if (q->unsized) buf_puts(&c->wire, "\r\n0\r\n\r\n");
}

static void h2_ask(client *c, const query *q, reply *r) {
    char length[24];
    snprintf(length, sizeof length, "%zu", q->n_body);
    const char *fields[][2] = {{":method", q->method}, {":path", q->target},
                               {":scheme", "http"},    {":authority", "test"},
                               {q->name, q->value},    {q->unsized ? NULL : "content-length", length}};
    nghttp2_nv pairs[COUNT_OF(fields)];
    size_t n = 0;
    for (size_t i = 0; i < COUNT_OF(fields); i++)
        if (fields[i][0])
            pairs[n++] = (nghttp2_nv){(uint8_t *)fields[i][0], (uint8_t *)fields[i][1], strlen(fields[i][0]),
                                      strlen(fields[i][1]), 0};
    buf_add(&r->upload, q->body, q->n_body);
    nghttp2_data_provider body = {.source.ptr = r, .read_callback = h2_upload};
    r->stream_id = nghttp2_submit_request(c->session, NULL, pairs, n, q->body ? &body : NULL, r);
}

reply *client_ask(client *c, query q) {
    if (q.body && !q.n_body) q.n_body = strlen(q.body);
    if (!q.method) q.method = q.body ? "POST" : "GET";
    reply *r = client_ask_raw(c, "");
    r->is_head = !strcmp(q.method, "HEAD");
    if (c->h2)
        h2_ask(c, &q, r);
    else
        h1_ask(c, &q);
    return r;
}

void client_cancel(client *c, const reply *r) {
    if (c->h2)
        nghttp2_submit_rst_stream(c->session, 0, r->stream_id, NGHTTP2_CANCEL);
    else
        client_hang_up(c);
}

void client_set_window(client *c, uint32_t n) {
    nghttp2_submit_settings(c->session, 0, &(nghttp2_settings_entry){NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, n}, 1);
}
