/* Shared by the files that answer routes:
 *   routes.c  finds the route and checks access
 *   intake.c  reads a body on another thread, and admits it
 *   call.c    follows a generation from the queue to its last byte
 *   status.c  probes, listings and administration */
#pragma once

#include "router/api/api.h"
#include "router/api/generation.h"
#include "router/api/metrics.h"
#include "router/work_queue.h"

enum { API_N_LANES = 3 };

struct api {
    struct event_base *base;
    const router_config *config;
    const http_server *http;
    fleet *fleet;
    metrics metrics;
    uint64_t started_ns;
    bool stopping;       /* On a signal. */
    uint64_t drained_ns; /* When a drain was ordered, or 0. */

    work_queue *lanes[API_N_LANES]; /* By the size of the body, so that a large one delays no small one. */
    uint64_t held_bytes;            /* Bodies, prompts, and whole replies until they are sent. */

    LIST_HEAD(, call) calls;
    buf scratch;
    uint64_t id_state;
};

typedef void api_route(api *a, http_request *request);

void api_refuse(api *a, http_request *request, const api_error *e); /* Answers, counts and logs. */
void api_respond_json(api *a, http_request *request, const http_header *headers, buf *body); /* Frees the body. */
bool api_find_catalog(const api *a, catalog **models, api_error *e); /* Fails while it is empty. */
/* On any thread. See catalog_find. */
served_model *api_find_model(const catalog *models, const char *name, size_t len, uint64_t dice, api_error *e);

bool intake_start(api *a, errmsg *err);
api_route intake_chat, intake_completion, intake_responses, intake_messages, intake_count_tokens, intake_tokenize,
    intake_detokenize;

/* Takes the generation, and a reference to its model. */
void call_start(api *a, http_request *request, generation *g, served_model *model, uint64_t arrived_ns);

api_route status_live, status_health, status_metrics, status_models, status_model, status_summary, status_workers,
    status_reset_cache;
