/* A client of either protocol that never blocks, so that a test can run it and the server on one thread. */
#pragma once

#include "common/buf.h"

#include <stdbool.h>

typedef struct {
    int status;
    buf headers; /* Lines of "name: value". */
    buf body;
    bool continued; /* A 100 Continue came first. */
    bool whole, cut;
    bool is_head;
    int32_t stream_id;
    buf upload;
    size_t n_uploaded;
} reply;

typedef struct {
    int fd;
    bool h2;
    void *session;
    buf wire;      /* Waits to be sent. A test may add to it. */
    size_t step;   /* The most bytes sent in one turn. */
    size_t budget; /* The most bytes that it will still send. */
    bool deaf;     /* It does not read. */
    bool closed, was_reset, saw_goaway;
    VEC(reply *) replies;
    size_t n_parsed;
} client;

client *client_new(const char *host, int port, bool h2);
void client_free(client *c);
void client_hang_up(client *c);
void client_turn(client *c); /* Sends and receives what it can. */

/* Only the target is required. name and value are an extra header; an unsized body has no Content-Length. */
typedef struct {
    const char *method, *target, *name, *value, *body;
    size_t n_body;
    bool unsized;
} query;

reply *client_ask(client *c, query q);
reply *client_ask_raw(client *c, const char *text); /* HTTP/1 only. */
void client_cancel(client *c, const reply *r);      /* Resets the stream, or hangs up. */
void client_set_window(client *c, uint32_t n);      /* HTTP/2 only. */
