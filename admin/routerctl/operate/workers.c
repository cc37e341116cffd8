/* `workers`: a row for each worker process. */
#include "admin/routerctl/operate/report.h"

table report_workers(const json_t *workers) {
    table t = {.align = "llrllrrrrrl", .spare = "-63-1-72-45"};
    table_add_titles(&t, "ID|HOST|PID|STATE|DEVICE|RUNNING|WAITING|POOL|HEADROOM|CACHED|MODEL");
    for (size_t i = 0; i < json_array_size(workers); i++) {
        const json_t *worker = json_array_get(workers, i);
        table_add(&t, "%s", report_text(worker, "id"));
        table_add(&t, "%s", report_text(worker, "host"));
        table_add(&t, "%.0f", report_number(worker, "pid"));
        table_add(&t, "%s", report_text(worker, "state"));
        table_add(&t, "%s", report_text(worker, "device"));
        table_add(&t, "%.0f", report_number(worker, "running"));
        table_add(&t, "%.0f", report_number(worker, "waiting"));
        table_add(&t, "%s",
                  report_size(report_number(worker, "pool.pages") * report_number(worker, "pool.page_bytes")).text);
        table_add(&t, "%.0f%%", report_percent(worker, "pool.headroom", "pool.pages"));
        table_add(&t, "%.0f%%", report_percent(worker, "pool.cached", "pool.pages"));
        table_add(&t, "%s", report_text(worker, "model"));
    }
    return t;
}

static void print_workers(const json_t *workers) {
    if (!json_array_size(workers)) {
        puts("No worker is connected.");
        return;
    }
    table t = report_workers(workers);
    table_print(&t);
}

static outcome run_workers(const invocation *in, errmsg *err) {
    return report_show(in, "/admin/workers", JSON_ARRAY, print_workers, err);
}

const command workers_command = {
    .name = "workers",
    .summary = "List the worker processes.",
    .details = "HEADROOM is the share of the page pool that is promised to no request.\n"
               "CACHED is the part of the pool that holds only prefixes for reuse.\n"
               "The ranks of a tensor-parallel replica have a row each, and one ID.\n"
               "A narrow terminal shows fewer columns. --json prints an array.",
    .run = run_workers,
};
