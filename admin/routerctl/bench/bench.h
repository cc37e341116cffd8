/* The parts of `bench`: bench.c plans the runs, bench_prompts.c makes the requests, bench_load.c sends them and
 * bench_report.c turns their timings into figures. */
#pragma once

#include "admin/routerctl/completion.h"

typedef struct {
    json_t *shared; /* The fields that every request has. */
    int input_len;  /* 0 for the chat prompts. */
    int vocab_size;
    uint64_t random; /* Advances with each request, so no two prompts start alike. */
} workload;

json_t *workload_request(workload *w, int index);

/* A run of n_requests, of which `concurrency` are open at any time. */
typedef struct {
    const char *label; /* For the line of progress. */
    int concurrency, n_requests;
    int timeout_s;

    VEC(completion_stats) succeeded;
    int n_failed;
    outcome first_outcome;
    errmsg first_cause;
    uint64_t elapsed_ns;
    bool used_http2;
} bench_run;

void bench_load(const client *c, workload *w, bench_run *run);

json_t *bench_summarize(bench_run *run);
void bench_print(const json_t *report);
