#include "proto/link/resolver.h"

#include "common/log.h"

#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

enum { LOOKUP_SECONDS = 1 };

struct resolver {
    link_address address;
    _Atomic(endpoint_list *) answer; /* Whoever takes it out owns it. */
    atomic_bool abandoned;           /* The thread then frees the resolver. */
};

static void free_answer(endpoint_list *answer) {
    if (answer) endpoint_list_free(answer);
    free(answer);
}

static void *follow(void *context) {
    resolver *r = context;
    for (int last_status = 0; !r->abandoned; sleep(LOOKUP_SECONDS)) {
        endpoint_list *answer = mem_zalloc(1, sizeof *answer);
        int status = address_resolve(&r->address, answer);
        if (status && status != last_status)
            log_warn("cannot look up %s: %s; still trying", r->address.host, gai_strerror(status));
        last_status = status;
        bool is_answer = !status || status == EAI_NONAME || status == EAI_NODATA;
        free_answer(is_answer ? atomic_exchange(&r->answer, answer) : answer);
    }
    free_answer(r->answer);
    free(r);
    return NULL;
}

resolver *resolver_new(const link_address *address) {
    resolver *r = mem_zalloc(1, sizeof *r);
    r->address = *address;
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, follow, r));
    pthread_detach(thread);
    return r;
}

void resolver_free(resolver *r) {
    if (r) r->abandoned = true;
}

bool resolver_take(resolver *r, endpoint_list *endpoints) {
    endpoint_list *answer = atomic_exchange(&r->answer, NULL);
    if (!answer) return false;
    endpoint_list_free(endpoints);
    *endpoints = *answer;
    free(answer);
    return true;
}
