/* Times the real engine with no router: prefill, and decode at several concurrencies. Run it with --help. */
#include "common/log.h"
#include "common/util.h"
#include "tests/worker/harness.h"

#include <stdio.h>

typedef struct {
    int n_prefill, n_context, n_steps, n_repeats;
    const char *concurrency;
} plan;

static const option plan_options[] = {
    {"prefill", OPTION_INT, offsetof(plan, n_prefill), "N", "Prompt length for prefill; 0 skips it.", 0, 1 << 20},
    {"context", OPTION_INT, offsetof(plan, n_context), "N", "Prompt length before decoding.", 1, 1 << 20},
    {"steps", OPTION_INT, offsetof(plan, n_steps), "N", "Decode steps timed; 0 skips them.", 0, 1 << 16},
    {"repeats", OPTION_INT, offsetof(plan, n_repeats), "N", "Prefills timed.", 1, 100},
    {"concurrency", OPTION_TEXT, offsetof(plan, concurrency), "LIST", "For decode.", 0, 0},
    {0},
};

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* With no n_tokens it gives times alone: what a round yields depends on acceptance, which random weights cannot show.
 */
static void report(const char *what, int n, int n_tokens, double *ms, int n_times) {
    qsort(ms, n_times, sizeof *ms, compare);
    printf("%-8s %6d  median %9.2f ms   best %9.2f ms", what, n, ms[n_times / 2], ms[0]);
    if (n_tokens)
        printf("   median %9.1f tok/s   best %9.1f tok/s", 1e3 * n_tokens / ms[n_times / 2], 1e3 * n_tokens / ms[0]);
    putchar('\n');
    fflush(stdout);
    free(ms);
}

static double ms_since(uint64_t start_ns) { return (double)(clock_ns() - start_ns) / MS_NS; }

static void time_prefill(rig *r, const plan *p) {
    double *ms = mem_zalloc(p->n_repeats, sizeof *ms);
    for (int i = 0; i < p->n_repeats; i++) {
        job j;
        job_init_random(&j, i, p->n_prefill, 1);
        uint64_t start_ns = clock_ns();
        rig_run(r, &j, 1);
        ms[i] = ms_since(start_ns);
        job_free(&j);
    }
    report("prefill", p->n_prefill, p->n_prefill, ms, p->n_repeats);
}

static void time_decode(rig *r, const plan *p, int n_jobs) {
    job *jobs = mem_zalloc(n_jobs, sizeof *jobs);
    for (int i = 0; i < n_jobs; i++) {
        job_init_random(&jobs[i], 1000 + i, p->n_context, engine_card(r->engine)->max_model_len - p->n_context);
        rig_submit(r, &jobs[i]);
    }
    while (!jobs[n_jobs - 1].bytes.len) rig_step(r);
    double *ms = mem_zalloc(p->n_steps, sizeof *ms);
    for (int i = 0; i < p->n_steps; i++) {
        CHECK(engine_load(r->engine).running == (uint32_t)n_jobs);
        uint64_t start_ns = clock_ns();
        rig_step(r);
        ms[i] = ms_since(start_ns);
    }
    bool plain = r->config.speculation == SPECULATION_OFF;
    report(plain ? "decode c" : "round c", n_jobs, plain ? n_jobs : 0, ms, p->n_steps);
    engine_cancel_all(r->engine);
    for (int i = 0; i < n_jobs; i++) job_free(&jobs[i]);
    free(jobs);
}

int main(int argc, char **argv) {
    plan p = {.n_prefill = 512, .n_context = 32, .n_steps = 32, .n_repeats = 3, .concurrency = "1,8"};
    worker_config config = worker_defaults;
    config.load_format = LOAD_DUMMY;
    config.speculation = SPECULATION_OFF;
    const option_group groups[] = {{"Timing", plan_options, &p}, {"Worker", worker_options, &config}, {0}};
    option_rest rest;
    errmsg err = {"give one FOLDER, which holds a config.json"};
    if (!options_parse(groups, argc, argv, &rest, &err) || rest.help || rest.n_words != 1) {
        printf("%s\n\nUsage: bench_step FOLDER [options]\n", err.text);
        options_help(groups, stdout);
        return EXIT_FAILURE;
    }
    config.model = config.folder = rest.words[0];
    log_setup("bench", LOG_LEVEL_WARN);

    rig r;
    uint64_t start_ns = clock_ns();
    rig_start(&r, config);
    printf("%s, ready in %.0f ms\n", r.dev.info.name, ms_since(start_ns));
    if (p.n_prefill) time_prefill(&r, &p);
    for (char *next = (char *)p.concurrency; p.n_steps && *next; next += *next == ',') {
        int n_jobs = (int)strtol(next, &next, 10);
        CHECK(n_jobs > 0);
        time_decode(&r, &p, n_jobs);
    }
    rig_stop(&r);
    return EXIT_SUCCESS;
}
