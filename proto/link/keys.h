/* The two CURVE key pairs of a cluster, both derived from its key: one for all routers, and one for all workers. */
#pragma once

#include <czmq.h>

enum { CURVE_KEY_BYTES = 32 };

typedef struct {
    struct key_pair {
        uint8_t secret[CURVE_KEY_BYTES], public[CURVE_KEY_BYTES];
    } router, worker;
} link_keys;

void keys_derive(link_keys *keys, const char *cluster_key);

/* Call before connecting. The socket then talks only to a holder of the routers' secret. */
void keys_secure_worker(const link_keys *keys, zsock_t *socket);
/* Call before binding. Returns the actor that admits only holders of the workers' secret; it outlives the socket. */
zactor_t *keys_secure_router(const link_keys *keys, zsock_t *socket);
