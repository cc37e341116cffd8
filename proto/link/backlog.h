/* Counts the bytes of the frames that ZeroMQ has been given and has not yet sent. It has no such limit of its own. */
#pragma once

#include <zmq.h>

typedef struct backlog backlog;

backlog *backlog_new(void);
void backlog_free(backlog *b); /* Accepts NULL. Its frames may outlive it. */

void *backlog_init_frame(backlog *b, zmq_msg_t *frame, size_t n_bytes); /* Returns the bytes to fill. */
size_t backlog_bytes(const backlog *b);
