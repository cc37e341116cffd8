/* A server and its clients on one thread. The handler answers "/echo" with the body, "/big" with BIG_BYTES, and
 * "/show" with what it saw; it holds any other request for the test to answer. */
#pragma once

#include "common/util.h"
#include "router/http/internal.h"
#include "tests/http/client.h"
#include "tests/test.h"

#define BIG_BYTES (4 * MIB)

typedef struct {
    http_request *request; /* NULL once it is gone. */
    int n_gone, n_drained;
} held;

typedef struct {
    struct event_base *base;
    http_config config; /* A test may change it before its first connection. */
    http_server *server;
    bool h2;
    VEC(client *) clients;
    VEC(held *) held;
    int n_handled;
} test_rig;

extern test_rig rig;
extern char pattern[BIG_BYTES]; /* Seeded letters. */

int rig_open_h1(void **state);
int rig_open_h2(void **state);
int rig_close(void **state);
#define ON_H1(test)                                                                                                    \
    { #test " (HTTP/1)", test, rig_open_h1, rig_close, NULL }
#define ON_H2(test)                                                                                                    \
    { #test " (HTTP/2)", test, rig_open_h2, rig_close, NULL }
#define ON_BOTH(test) ON_H1(test), ON_H2(test)

client *rig_connect(void);
client *rig_connect_to(const char *host);
void rig_turn(void);
void rig_run_ms(int ms);
held *rig_hold(client *c, reply **r); /* Sends a request, and waits until the handler has it. */

#define WAIT(condition)                                                                                                \
    for (uint64_t give_up_ns = clock_ns() + 30 * SECOND_NS; !(condition); rig_turn())                                  \
        if (clock_ns() > give_up_ns) fail_msg("waited in vain for %s", #condition)

void expect_reply(reply *r, int status, const char *body);
void expect_refusal(reply *r, int status, const char *code);
void expect_header(const reply *r, const char *line);
