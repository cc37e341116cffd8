#include "router/api/internal.h"

#include "common/util.h"
#include "router/api/json_out.h"

#include <event2/http.h>
#include <inttypes.h>
#include <string.h>

static void write_string(buf *out, const char *opening, const char *text) {
    buf_puts(out, opening);
    if (text)
        json_out_string(out, text);
    else
        json_out_literal(out, "null");
}

void status_live(api *a, http_request *request) {
    buf body = {0};
    json_out_literal(&body, "{\"status\":\"ok\"}");
    api_respond_json(a, request, NULL, &body);
}

/* A router learns of a model from its workers, and until then would answer 404. The wait has an end, so that a model
 * that cannot start does not keep the others from being served. */
static bool awaits_model(const api *a) {
    const option_list *names = &a->config->awaited_models;
    if (clock_ns() - a->started_ns > a->config->worker_wait_seconds * SECOND_NS) return false;
    for (int i = 0; i < names->n; i++)
        if (!catalog_find(fleet_catalog(a->fleet), names->at[i], strlen(names->at[i]), 0)) return true;
    return false;
}

void status_health(api *a, http_request *request) {
    bool has_worker = fleet_count(a->fleet).workers > 0;
    if (!a->stopping && !a->drained_ns && has_worker && !awaits_model(a)) {
        status_live(a, request);
        return;
    }
    api_error e;
    if (a->stopping)
        api_error_set(&e, 503, "shutting_down", "The server is shutting down.");
    else if (a->drained_ns)
        api_error_set(&e, 503, "draining", "The server is draining.");
    else if (has_worker)
        api_error_set(&e, 503, "no_worker", "A model of --await-model has had no worker yet.");
    else
        api_error_set(&e, 503, "no_worker", "No worker is ready.");
    api_error_respond(&e, request);
}

void status_metrics(api *a, http_request *request) {
    buf body = {0};
    metrics_write(&a->metrics, a->fleet, &body);
    http_respond(request, 200, "text/plain; version=0.0.4; charset=utf-8", NULL, body.data, body.len);
    buf_free(&body);
}

static void write_model(const served_model *model, buf *out) {
    write_string(out, "{\"id\":", model->card->name);
    write_string(out, ",\"object\":\"model\",\"owned_by\":\"ballast\",\"root\":", model->card->root);
    buf_printf(out, ",\"created\":%" PRId64 ",\"max_model_len\":%u}", model->created, model->card->max_model_len);
}

/* Some clients poll this for readiness, so it does not succeed with an empty list. */
void status_models(api *a, http_request *request) {
    catalog *models;
    api_error e;
    if (!api_find_catalog(a, &models, &e)) {
        api_error_respond(&e, request);
        return;
    }
    buf body = {0};
    json_out_literal(&body, "{\"object\":\"list\",\"data\":[");
    for (size_t i = 0; i < models->entries.n; i++) {
        if (catalog_repeats_name(models, i)) continue;
        if (i) buf_putc(&body, ',');
        write_model(models->entries.at[i].model, &body);
    }
    json_out_literal(&body, "]}");
    api_respond_json(a, request, NULL, &body);
}

void status_model(api *a, http_request *request) {
    size_t len;
    char *name = evhttp_uridecode(request->path + strlen("/v1/models/"), 0, &len);
    CHECK(name);
    catalog *models;
    const served_model *model;
    api_error e;
    if (api_find_catalog(a, &models, &e) && (model = api_find_model(models, name, len, 0, &e))) {
        buf body = {0};
        write_model(model, &body);
        api_respond_json(a, request, NULL, &body);
    } else {
        api_refuse(a, request, &e);
    }
    free(name);
}

/* Up to the last position that was ever drafted. */
static void write_by_position(buf *out, const char *opening, const uint64_t *counts, const metrics *m) {
    buf_puts(out, opening);
    for (int i = 0; i < LINK_MAX_DRAFTS && m->drafted[i]; i++) buf_printf(out, "%s%" PRIu64, i ? "," : "", counts[i]);
}

void status_summary(api *a, http_request *request) {
    fleet_totals t = fleet_count(a->fleet);
    const metrics *m = &a->metrics;
    const catalog *models = fleet_catalog(a->fleet);
    const served_model *model = models->entries.n ? models->entries.at[0].model : NULL;
    buf out = {0};
    buf_printf(&out,
               "{\"version\":\"" BALLAST_VERSION "\",\"state\":\"%s\",\"uptime_seconds\":%.1f,\"workers\":%" PRIu64,
               a->stopping || a->drained_ns ? "draining"
               : t.workers                  ? "ready"
                                            : "no_worker",
               (double)(clock_ns() - a->started_ns) / SECOND_NS, t.workers);
    if (model) {
        write_string(&out, ",\"model\":{\"name\":", model->card->name);
        write_string(&out, ",\"fingerprint\":", model->card->fingerprint);
        buf_printf(&out, ",\"max_model_len\":%u}", model->card->max_model_len);
    } else {
        json_out_literal(&out, ",\"model\":null");
    }
    buf_printf(&out,
               ",\"requests\":{\"queued\":%zu,\"waiting\":%" PRIu64 ",\"running\":%" PRIu64 ",\"finished\":%" PRIu64
               ",\"failed\":%" PRIu64 ",\"cancelled\":%" PRIu64 ",\"refused\":%" PRIu64 ",\"failovers\":%" PRIu64 "}",
               t.queued, t.waiting, t.running, m->stopped + m->at_length, m->failed, m->cancelled, m->refused,
               t.failovers);
    buf_printf(&out, ",\"tokens\":{\"prompt\":%" PRIu64 ",\"cached\":%" PRIu64 ",\"generated\":%" PRIu64 "}",
               m->prompt_tokens, m->cached_tokens, m->generated_tokens);
    write_by_position(&out, ",\"speculation\":{\"drafted\":[", m->drafted, m);
    write_by_position(&out, "],\"accepted\":[", m->accepted, m);
    json_out_literal(&out, "]}");
    buf_printf(&out, ",\"pool\":{\"pages\":%" PRIu64 ",\"reserved\":%" PRIu64 ",\"cached\":%" PRIu64 "}}", t.pages,
               t.reserved_pages, t.cached_pages);
    api_respond_json(a, request, NULL, &out);
}

static void write_worker(const fleet_worker *w, buf *out) {
    const Pb__Card *card = w->model ? w->model->card : NULL;
    const Pb__Load *load = &w->load;
    write_string(out, "{\"id\":", w->id);
    write_string(out, ",\"host\":", w->host);
    buf_printf(out, ",\"pid\":%u,\"state\":\"%s\"", w->pid, fleet_worker_state_name(w->state));
    write_string(out, ",\"device\":", w->device);
    write_string(out, ",\"model\":", card ? card->name : NULL);
    write_string(out, ",\"fingerprint\":", card ? card->fingerprint : NULL);
    buf_printf(out, ",\"running\":%u,\"waiting\":%u", load->running, load->waiting);
    buf_printf(out, ",\"pool\":{\"pages\":%u,\"reserved\":%u,\"cached\":%u,\"page_bytes\":%" PRIu64 "}", load->pages,
               load->reserved_pages, load->cached_pages, w->limits.page_bytes);
    buf_printf(out, ",\"steps\":%" PRIu64 ",\"parks\":%" PRIu64 "}", load->steps, load->parks);
}

void status_workers(api *a, http_request *request) {
    buf out = {0};
    buf_putc(&out, '[');
    for (const fleet_worker *w = NULL; (w = fleet_next_worker(a->fleet, w));) {
        if (out.len > 1) buf_putc(&out, ',');
        write_worker(w, &out);
    }
    buf_putc(&out, ']');
    api_respond_json(a, request, NULL, &out);
}

typedef struct {
    api *api;
    http_request *request;
} pending_reset;

static void reset_is_done(void *context) {
    pending_reset *reset = context;
    status_live(reset->api, reset->request);
    free(reset);
}

static void reset_is_unwanted(void *context) {
    fleet_forget_reset(((pending_reset *)context)->api->fleet, context);
    free(context);
}

void status_reset_cache(api *a, http_request *request) {
    pending_reset *reset = mem_zalloc(1, sizeof *reset);
    *reset = (pending_reset){a, request};
    http_watch(request, reset_is_unwanted, NULL, reset);
    fleet_reset_caches(a->fleet, reset_is_done, reset);
}
