/* `bench`: warms an OpenAI-compatible server up, then measures it at each concurrency. */
#include "admin/routerctl/bench/bench.h"

#include "admin/routerctl/command.h"
#include "admin/routerctl/drafts.h"
#include "admin/routerctl/terminal.h"
#include "common/util.h"

#include <limits.h>
#include <signal.h>
#include <sys/resource.h>

enum {
    REPORT_VERSION = 1,
    MAX_CONCURRENCY = 10000,
    MAX_REQUESTS = 1000000,
    WARMUP_TOKENS = 16,
    SPARE_DESCRIPTORS = 32
};

typedef struct {
    const char *concurrency, *model, *temperature;
    int n_requests, input_len, output_len, vocab_size, n_warmup, seed, timeout_s;
    bool ignore_eos, http2;
} bench_config;

static bench_config config = {
    .concurrency = "1,8",
    .temperature = "0",
    .output_len = 128,
    .vocab_size = 1000,
    .n_warmup = 1,
    .timeout_s = 3600,
    .ignore_eos = true,
};

static bool parse_levels(const char *text, id_vec *levels, errmsg *err) {
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    for (char *at = (char *)text;; at++) {
        long n = strtol(at, &at, 10);
        if (n < 1 || n > MAX_CONCURRENCY || (*at && *at != ','))
            return err_set(err, "--concurrency takes a list such as 1,8 of numbers up to %d, not '%s'", MAX_CONCURRENCY,
                           text);
        if ((rlim_t)n + SPARE_DESCRIPTORS > files.rlim_max)
            return err_set(err, "a concurrency of %ld needs a higher limit on open files (ulimit -n)", n);
        if (config.n_requests && config.n_requests < n)
            return err_set(err, "--requests %d cannot reach a concurrency of %ld; raise it, or set --concurrency",
                           config.n_requests, n);
        vec_push(levels, (uint32_t)n);
        if (!*at) return true;
    }
}

static outcome describe_requests(const client *c, json_t *shared, errmsg *err) {
    if (!completion_set_number(shared, "temperature", config.temperature, err)) return OUTCOME_USAGE;
    if (config.ignore_eos) json_object_set_new(shared, "ignore_eos", json_true());
    json_t *model;
    outcome result = client_model(c, config.model, &model, err);
    if (!result) json_object_set_new(shared, "model", model);
    return result;
}

static outcome warm_up(const client *c, workload *w, errmsg *err) {
    if (!config.n_warmup) return OUTCOME_OK;
    json_object_set_new(w->shared, "max_tokens", json_integer(MIN(config.output_len, WARMUP_TOKENS)));
    bench_run run = {
        .label = "warm-up", .concurrency = 1, .n_requests = config.n_warmup, .timeout_s = config.timeout_s};
    bench_load(c, w, &run);
    free(run.succeeded.at);
    return run.n_failed ? fail(err, run.first_outcome, "the warm-up failed: %s", run.first_cause.text) : OUTCOME_OK;
}

/* A server that ignores a field would otherwise be measured on an easier job without anyone noticing. */
static void warn_of_other_lengths(const bench_run *run) {
    size_t n_other = 0;
    for (size_t i = 0; i < run->succeeded.n; i++) {
        const completion_stats *s = &run->succeeded.at[i];
        n_other += (config.ignore_eos && s->n_output != config.output_len) ||
                   (config.input_len && s->n_prompt != config.input_len);
    }
    if (n_other)
        fprintf(stderr, "routerctl: %s: %zu requests did not have the lengths asked for\n", run->label, n_other);
}

/* Adds the run to the report. Returns false if any request failed. */
static bool measure(const client *c, workload *w, int concurrency, json_t *report) {
    char label[32];
    snprintf(label, sizeof label, "concurrency %d", concurrency);
    bench_run run = {
        .label = label,
        .concurrency = concurrency,
        .n_requests = config.n_requests ? config.n_requests : MAX(8, 4 * concurrency),
        .timeout_s = config.timeout_s,
    };
    draft_counts before = drafts_read(c);
    bench_load(c, w, &run);
    draft_counts after = drafts_read(c);
    warn_of_other_lengths(&run);
    if (run.n_failed) {
        errmsg line = run.first_cause;
        err_prefix(&line, "%s: %d of %d requests failed; the first", label, run.n_failed, run.n_requests);
        terminal_print_error(line.text);
    }
    if (run.used_http2) json_object_set_new(report, "protocol", json_string("HTTP/2"));
    json_t *summary = bench_summarize(&run);
    json_object_set_new(summary, "speculation", drafts_between(&before, &after));
    json_array_append_new(json_object_get(report, "runs"), summary);
    free(run.succeeded.at);
    return !run.n_failed;
}

static outcome measure_all(const invocation *in, workload *w, const id_vec *levels, errmsg *err) {
    json_object_set_new(w->shared, "max_tokens", json_integer(config.output_len));
    json_t *report = json_pack("{s:i,s:o,s:s,s:O,s:o?,s:i,s:b,s:O,s:i,s:[]}", "version", REPORT_VERSION, "url",
                               json_string_nocheck(client_url(in->client)), "protocol", "HTTP/1.1", "model",
                               json_object_get(w->shared, "model"), "input_len",
                               config.input_len ? json_integer(config.input_len) : NULL, "output_len",
                               config.output_len, "ignore_eos", config.ignore_eos, "temperature",
                               json_object_get(w->shared, "temperature"), "seed", config.seed, "runs");
    bool ok = true;
    for (size_t i = 0; i < levels->n; i++) ok &= measure(in->client, w, (int)levels->at[i], report);
    (in->json ? terminal_print_json : bench_print)(report);
    json_decref(report);
    return ok ? OUTCOME_OK : fail(err, OUTCOME_FAILED, "some requests failed; a run with failures has no throughput");
}

static outcome run_bench(const invocation *in, errmsg *err) {
    signal(SIGPIPE, SIG_IGN); /* libcurl is told not to guard its own writes. */
    if (config.http2) client_use_http2(in->client);
    if (!config.seed) config.seed = 1 + (int)rng_below(&(uint64_t){clock_ns()}, INT_MAX - 1);
    workload w = {json_object(), config.input_len, config.vocab_size, (uint64_t)config.seed};
    id_vec levels = {0};
    outcome result = parse_levels(config.concurrency, &levels, err) ? OUTCOME_OK : OUTCOME_USAGE;
    if (!result) result = describe_requests(in->client, w.shared, err);
    if (!result) result = warm_up(in->client, &w, err);
    if (!result) result = measure_all(in, &w, &levels, err);
    free(levels.at);
    json_decref(w.shared);
    return result;
}

#define FIELD(name) offsetof(bench_config, name)
static const option options[] = {
    {"concurrency", OPTION_TEXT, FIELD(concurrency), "LIST", "Requests open at once; one run for each number.", 0, 0},
    {"requests", OPTION_INT, FIELD(n_requests), "N", "In each run. Default: 4 times its concurrency, and at least 8.",
     1, MAX_REQUESTS},
    {"input-len", OPTION_INT, FIELD(input_len), "N",
     "Send N random token ids to /v1/completions, in place of chat prompts.", 1, 1 << 24},
    {"vocab-size", OPTION_INT, FIELD(vocab_size), "N", "The random ids stay below N.", 16, INT_MAX},
    {"output-len", OPTION_INT, FIELD(output_len), "N", "Tokens in each reply.", 1, INT_MAX},
    {"ignore-eos", OPTION_FLAG, FIELD(ignore_eos), NULL, "Have each reply run to its full length.", 0, 0},
    {"temperature", OPTION_TEXT, FIELD(temperature), "T", "0 is greedy.", 0, 0},
    {"model", OPTION_TEXT, FIELD(model), "NAME", "Default: the first that the server lists.", 0, 0},
    {"http2", OPTION_FLAG, FIELD(http2), NULL, "Use HTTP/2 on an http:// URL. An https:// URL negotiates it.", 0, 0},
    {"warmup", OPTION_INT, FIELD(n_warmup), "N", "Short requests that are sent first and not measured.", 0,
     MAX_REQUESTS},
    {"seed", OPTION_INT, FIELD(seed), "N", "Repeat a run's prompts, which may be cached. Default: new ones.", 1,
     INT_MAX},
    {"timeout", OPTION_INT, FIELD(timeout_s), "SECONDS", "A request that takes longer has failed.", 1, 1000000},
    {0},
};

const command bench_command = {
    .name = "bench",
    .summary = "Measure the latency and throughput of any OpenAI-compatible server.",
    .details = "Tokens are counted by the server's usage. OUTPUT/S is output tokens over the\n"
               "whole run. DECODE/S leaves out each request's first token, and the time in which\n"
               "no request was decoding. A run with a failed request has neither.\n\n"
               "  routerctl bench\n"
               "  routerctl bench --input-len 1024 --output-len 128 --concurrency 1,8,32 --json",
    .options = options,
    .config = &config,
    .run = run_bench,
};
