/* `status` and `workers`: the server's own account of itself. A field that is missing shows as "-" or 0. */
#include "admin/routerctl/command.h"
#include "admin/routerctl/drafts.h"
#include "admin/routerctl/terminal.h"
#include "common/util.h"

#include <string.h>

static const char *text_at(const json_t *object, const char *name) {
    const char *text = json_string_value(json_object_get(object, name));
    return text ? text : "-";
}

static double number_at(const json_t *object, const char *name) {
    return json_number_value(json_object_get(object, name));
}

static double percent(const json_t *object, const char *part, const char *whole) {
    return number_at(object, whole) > 0 ? 100 * number_at(object, part) / number_at(object, whole) : 0;
}

static void add_state(table *t, const json_t *status) {
    long long s = (long long)MIN(MAX(number_at(status, "uptime_seconds"), 0), 1e12);
    table_add(t, "State");
    table_add(t, "%s, version %s, up %lld:%02lld:%02lld", text_at(status, "state"), text_at(status, "version"),
              s / 3600, s / 60 % 60, s % 60);
    const json_t *model = json_object_get(status, "model");
    table_add(t, "Model");
    if (json_is_object(model))
        table_add(t, "%s, %.0f tokens of context, %s", text_at(model, "name"), number_at(model, "max_model_len"),
                  text_at(model, "fingerprint"));
    else
        table_add(t, "none yet");
    table_add(t, "Workers");
    table_add(t, "%.0f", number_at(status, "workers"));
}

static void add_load(table *t, const json_t *status) {
    const json_t *requests = json_object_get(status, "requests"), *tokens = json_object_get(status, "tokens");
    const json_t *pool = json_object_get(status, "pool");
    table_add(t, "Requests");
    table_add(t, "%.0f running, %.0f waiting at a worker, %.0f queued", number_at(requests, "running"),
              number_at(requests, "waiting"), number_at(requests, "queued"));
    table_add(t, "So far");
    table_add(t, "%.0f finished, %.0f failed, %.0f cancelled, %.0f refused, %.0f failovers",
              number_at(requests, "finished"), number_at(requests, "failed"), number_at(requests, "cancelled"),
              number_at(requests, "refused"), number_at(requests, "failovers"));
    table_add(t, "Tokens");
    table_add(t, "%.0f prompt (%.0f%% cached), %.0f generated", number_at(tokens, "prompt"),
              percent(tokens, "cached", "prompt"), number_at(tokens, "generated"));
    table_add(t, "Pool");
    table_add(t, "%.0f pages, %.0f%% reserved, %.0f%% cached", number_at(pool, "pages"),
              percent(pool, "reserved", "pages"), percent(pool, "cached", "pages"));
}

static outcome run_status(const invocation *in, errmsg *err) {
    json_t *status;
    outcome result = client_get(in->client, "/admin/status", JSON_OBJECT, &status, err);
    if (result) return result;
    if (in->json) {
        terminal_print_json(status);
    } else {
        table t = {.align = "ll"};
        add_state(&t, status);
        add_load(&t, status);
        drafts_add_rows(&t, "Drafts", json_object_get(status, "speculation"));
        table_print(&t);
    }
    const char *state = text_at(status, "state");
    if (strcmp(state, "ready") != 0)
        result = fail(err, OUTCOME_NOT_READY, "the server is not ready: its state is %s", state);
    json_decref(status);
    return result;
}

static void print_workers(const json_t *workers) {
    table t = {.align = "llrllrrrrrl"};
    table_add_titles(&t, "ID|HOST|PID|STATE|DEVICE|RUNNING|WAITING|POOL|RESERVED|CACHED|MODEL");
    for (size_t i = 0; i < json_array_size(workers); i++) {
        const json_t *worker = json_array_get(workers, i), *pool = json_object_get(worker, "pool");
        table_add(&t, "%s", text_at(worker, "id"));
        table_add(&t, "%s", text_at(worker, "host"));
        table_add(&t, "%.0f", number_at(worker, "pid"));
        table_add(&t, "%s", text_at(worker, "state"));
        table_add(&t, "%s", text_at(worker, "device"));
        table_add(&t, "%.0f", number_at(worker, "running"));
        table_add(&t, "%.0f", number_at(worker, "waiting"));
        table_add(&t, "%.0f MiB", number_at(pool, "pages") * number_at(pool, "page_bytes") / MIB);
        table_add(&t, "%.0f%%", percent(pool, "reserved", "pages"));
        table_add(&t, "%.0f%%", percent(pool, "cached", "pages"));
        table_add(&t, "%s", text_at(worker, "model"));
    }
    table_print(&t);
}

static outcome run_workers(const invocation *in, errmsg *err) {
    json_t *workers;
    outcome result = client_get(in->client, "/admin/workers", JSON_ARRAY, &workers, err);
    if (result) return result;
    if (in->json)
        terminal_print_json(workers);
    else if (json_array_size(workers))
        print_workers(workers);
    else
        puts("No worker is connected.");
    json_decref(workers);
    return OUTCOME_OK;
}

const command status_command = {
    .name = "status",
    .summary = "Show the server's state, model, load and totals.",
    .details = "Exits with 4 unless the server can take requests, so a script can wait on it.",
    .run = run_status,
};

const command workers_command = {
    .name = "workers",
    .summary = "List the worker processes.",
    .details = "RESERVED is the share of the page pool that is promised to admitted requests.\n"
               "CACHED is the share that holds prefixes for reuse.\nWith --json it prints an array, one object for "
               "each worker.",
    .run = run_workers,
};
