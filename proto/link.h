/* The ZeroMQ link between a router, which listens, and its workers, which dial and redial for as long as it takes.
 * One thread uses an end. No call blocks, and a message that was accepted is lost only with its connection: queues
 * have no high-water mark, since the requests in flight already bound what either side sends. */
#pragma once

#include "common/error.h"
#include "proto/ballast.pb-c.h"

#include <zmq.h>

#define LINK_PROTOCOL 1                    /* Status.protocol */
#define LINK_MAX_MESSAGE_BYTES (256 << 20) /* A peer that sends more is disconnected. A Card is the largest. */

/* The limits that ballast.proto states for a Submit. */
#define LINK_MAX_STOP_TOKENS 64
#define LINK_MAX_BIASES 1024
#define LINK_MAX_TOP_LOGPROBS 20
#define LINK_MAX_MARKS 4
#define LINK_MAX_DRAFTS 15
#define LINK_PARTITION_BYTES 16

typedef struct link_end link_end;

/* Names one connection to a router's end; a worker that redials is a new peer. A worker's only peer is LINK_ROUTER. */
typedef uint32_t link_peer;
#define LINK_ROUTER 0

/* address is ipc://PATH, in an existing folder that belongs to this user and is closed to all others. */
link_end *link_listen(const char *address, errmsg *err);
link_end *link_dial(const char *address, errmsg *err);
void link_free(link_end *end); /* Accepts NULL. Discards what is still queued. */

/* Both return false, having sent nothing, if the peer is not connected. */
bool link_send(link_end *end, link_peer to, const ProtobufCMessage *message);
bool link_send_packed(link_end *end, link_peer to, const void *bytes, size_t n_bytes);

typedef struct {
    enum {
        LINK_MESSAGE,
        LINK_GARBLED, /* Bytes that are not a message. */
        LINK_DROPPED, /* The connection is gone. Messages that it had already delivered may still follow. */
    } kind;
    link_peer peer;
    union { /* For LINK_MESSAGE, else NULL. The caller releases it with link_message_free. */
        ProtobufCMessage *message;
        Pb__ToRouter *to_router; /* At an end that listens. */
        Pb__ToWorker *to_worker; /* At an end that dials. */
    };
} link_event;

bool link_receive(link_end *end, link_event *event); /* False if nothing is waiting. */
void link_message_free(ProtobufCMessage *message);   /* Accepts NULL. Any thread. */

/* Items for zmq_poll, of which one is ready whenever link_receive has something. Each item's fd suits other pollers,
 * but signals edges only: call link_receive until it returns false on each wake-up, and also after sending. */
#define LINK_N_POLL_ITEMS 2
void link_poll_items(link_end *end, zmq_pollitem_t items[LINK_N_POLL_ITEMS]);
