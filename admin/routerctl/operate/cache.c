/* `cache`: what the prefix caches hold and have saved, and emptying them. */
#include "admin/routerctl/operate/report.h"

static bool resets;

static void print_totals(const json_t *cache) {
    table t = {.align = "ll"};
    table_add(&t, "Hit rate");
    table_add(&t, "%.0f%%: %.0f of %.0f prompt tokens", report_percent(cache, "hit_tokens", "prompt_tokens"),
              report_number(cache, "hit_tokens"), report_number(cache, "prompt_tokens"));
    table_add(&t, "Recomputed");
    table_add(&t, "%.0f cached tokens, for lack of a state snapshot", report_number(cache, "tokens_without_snapshot"));
    table_print(&t);
}

static void print_cache(const json_t *cache) {
    if (resets) puts("The prefix caches were emptied.");
    print_totals(cache);
    const json_t *workers = json_object_get(cache, "workers");
    if (!json_array_size(workers)) return;
    table t = {.align = "lrrrrl", .spare = "--32-1"};
    table_add_titles(&t, "WORKER|CACHED|OF POOL|PROMPT TOKENS|HIT RATE|MODEL");
    for (size_t i = 0; i < json_array_size(workers); i++) {
        const json_t *worker = json_array_get(workers, i);
        table_add(&t, "%s", report_text(worker, "id"));
        table_add(&t, "%s",
                  report_size(report_number(worker, "pool.cached") * report_number(worker, "pool.page_bytes")).text);
        table_add(&t, "%.0f%%", report_percent(worker, "pool.cached", "pool.pages"));
        table_add(&t, "%.0f", report_number(worker, "prompt_tokens"));
        table_add(&t, "%.0f%%", report_percent(worker, "hit_tokens", "prompt_tokens"));
        table_add(&t, "%s", report_text(worker, "model"));
    }
    putchar('\n');
    table_print(&t);
}

static outcome run_cache(const invocation *in, errmsg *err) {
    json_t *reply = NULL, *nothing = json_object();
    outcome result = resets ? client_post(in->client, "/reset_prefix_cache", nothing, &reply, err) : OUTCOME_OK;
    json_decref(nothing);
    json_decref(reply);
    return result ? result : report_show(in, "/admin/cache", JSON_OBJECT, print_cache, err);
}

const command cache_command = {
    .name = "cache",
    .summary = "Show the prefix caches' sizes and hit rates, or empty them.",
    .details = "CACHED counts pages that no running request uses. The hit rates cover the\n"
               "requests of this router since it started.",
    .options = (const option[]){{"reset", OPTION_FLAG, 0, NULL, "Empty every worker's cache first.", 0, 0}, {0}},
    .config = &resets,
    .run = run_cache,
};
