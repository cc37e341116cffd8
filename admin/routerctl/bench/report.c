/* The figures of a run, as JSON, and the tables that show that JSON. A figure that was not measured is null. */
#include "admin/routerctl/bench/bench.h"
#include "admin/routerctl/drafts.h"
#include "common/util.h"

#include <math.h>

/* NAN leaves the request out. */
static double ttft_ms(const completion_stats *s) { return (double)(s->first_ns - s->start_ns) / 1e6; }

static double tpot_ms(const completion_stats *s) {
    return s->n_output > 1 && s->last_ns > s->first_ns
               ? (double)(s->last_ns - s->first_ns) / 1e6 / (double)(s->n_output - 1)
               : NAN;
}

static double e2e_ms(const completion_stats *s) { return (double)(s->end_ns - s->start_ns) / 1e6; }

static const struct {
    const char *key, *title;
    double (*of)(const completion_stats *s);
} latencies[] = {
    {"ttft_ms", "first token", ttft_ms},
    {"tpot_ms", "per output token", tpot_ms},
    {"e2e_ms", "end to end", e2e_ms},
};

static json_t *figure(double value) { return isfinite(value) ? json_real(round(value * 1e3) / 1e3) : json_null(); }

static int by_value(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static double quantile(const double *sorted, size_t n, double q) {
    if (!n) return NAN;
    double place = q * (double)(n - 1);
    size_t below = (size_t)place;
    return sorted[below] + (sorted[MIN(below + 1, n - 1)] - sorted[below]) * (place - (double)below);
}

static json_t *spread(const bench_run *run, double (*of)(const completion_stats *s)) {
    double *values = mem_zalloc(run->succeeded.n + 1, sizeof *values);
    size_t n = 0;
    for (size_t i = 0; i < run->succeeded.n; i++) {
        values[n] = of(&run->succeeded.at[i]);
        n += !isnan(values[n]);
    }
    qsort(values, n, sizeof *values, by_value);
    json_t *result = json_pack("{s:o,s:o,s:o}", "median", figure(quantile(values, n, 0.5)), "p99",
                               figure(quantile(values, n, 0.99)), "worst", figure(quantile(values, n, 1)));
    free(values);
    return result;
}

static int by_first_token(const void *a, const void *b) {
    uint64_t x = ((const completion_stats *)a)->first_ns, y = ((const completion_stats *)b)->first_ns;
    return (x > y) - (x < y);
}

/* The tokens after each request's first, over the time in which at least one request was between its first and last. */
static double decode_rate(bench_run *run) {
    if (!run->succeeded.n) return NAN;
    qsort(run->succeeded.at, run->succeeded.n, sizeof *run->succeeded.at, by_first_token);
    uint64_t busy_ns = 0, covered_ns = 0;
    int64_t n_tokens = 0;
    for (size_t i = 0; i < run->succeeded.n; i++) {
        const completion_stats *s = &run->succeeded.at[i];
        if (isnan(tpot_ms(s))) continue;
        n_tokens += s->n_output - 1;
        if (s->last_ns > covered_ns) busy_ns += s->last_ns - MAX(s->first_ns, covered_ns);
        covered_ns = MAX(covered_ns, s->last_ns);
    }
    return busy_ns ? (double)n_tokens * 1e9 / (double)busy_ns : NAN;
}

json_t *bench_summarize(bench_run *run) {
    json_int_t n_prompt = 0, n_cached = 0, n_output = 0;
    bool knows_cached = false;
    for (size_t i = 0; i < run->succeeded.n; i++) {
        const completion_stats *s = &run->succeeded.at[i];
        n_prompt += s->n_prompt;
        n_cached += MAX(s->n_cached, 0);
        n_output += s->n_output;
        knows_cached |= s->n_cached >= 0;
    }
    char *cause = terminal_escape(run->first_cause.text); /* It may have been cut inside a character. */
    double seconds = (double)run->elapsed_ns / 1e9;
    json_t *result =
        json_pack("{s:i,s:i,s:i,s:o?,s:o,s:I,s:o?,s:I}", "concurrency", run->concurrency, "requests", run->n_requests,
                  "failed", run->n_failed, "first_failure", run->n_failed ? json_string(cause) : NULL, "seconds",
                  figure(seconds), "prompt_tokens", n_prompt, "cached_tokens",
                  knows_cached ? json_integer(n_cached) : NULL, "output_tokens", n_output);
    free(cause);
    /* Failed requests lighten the load on the rest, so a run with any has no rate. */
    json_object_set_new(result, "output_tokens_per_second", figure(run->n_failed ? NAN : (double)n_output / seconds));
    json_object_set_new(result, "decode_tokens_per_second", figure(run->n_failed ? NAN : decode_rate(run)));
    for (size_t i = 0; i < COUNT_OF(latencies); i++)
        json_object_set_new(result, latencies[i].key, spread(run, latencies[i].of));
    return result;
}

static void add_figure(table *t, const json_t *object, const char *key) {
    const json_t *value = json_object_get(object, key);
    if (json_is_integer(value))
        table_add(t, "%lld", json_integer_value(value));
    else if (json_is_real(value))
        table_add(t, "%.2f", json_real_value(value));
    else
        table_add(t, "-");
}

static void print_throughput(const json_t *runs) {
    static const char *const keys[] = {"concurrency",
                                       "requests",
                                       "failed",
                                       "prompt_tokens",
                                       "cached_tokens",
                                       "output_tokens",
                                       "output_tokens_per_second",
                                       "decode_tokens_per_second"};
    table t = {.align = "rrrrrrrr"};
    table_add_titles(&t, "CONC|REQUESTS|FAILED|TOKENS IN|CACHED|TOKENS OUT|OUTPUT/S|DECODE/S");
    for (size_t i = 0; i < json_array_size(runs); i++)
        for (size_t k = 0; k < COUNT_OF(keys); k++) add_figure(&t, json_array_get(runs, i), keys[k]);
    table_print(&t);
}

static void print_latency(const json_t *runs) {
    table t = {.align = "rlrrr"};
    table_add_titles(&t, "CONC|LATENCY, MS|MEDIAN|P99|WORST");
    for (size_t i = 0; i < json_array_size(runs); i++)
        for (size_t k = 0; k < COUNT_OF(latencies); k++) {
            const json_t *run = json_array_get(runs, i), *figures = json_object_get(run, latencies[k].key);
            add_figure(&t, run, "concurrency");
            table_add(&t, "%s", latencies[k].title);
            add_figure(&t, figures, "median");
            add_figure(&t, figures, "p99");
            add_figure(&t, figures, "worst");
        }
    table_print(&t);
}

static void print_drafts(const json_t *runs) {
    table t = {.align = "ll"};
    for (size_t i = 0; i < json_array_size(runs); i++) {
        const json_t *run = json_array_get(runs, i);
        char title[48];
        snprintf(title, sizeof title, "Drafts at %lld", json_integer_value(json_object_get(run, "concurrency")));
        drafts_add_rows(&t, title, json_object_get(run, "speculation"));
    }
    if (!t.cells.n) return;
    putchar('\n');
    table_print(&t);
}

void bench_print(const json_t *report) {
    const char *model, *url, *protocol;
    const json_t *input_len, *runs;
    int output_len, seed;
    CHECK(!json_unpack((json_t *)report, "{s:s,s:s,s:s,s:o,s:i,s:i,s:o}", "model", &model, "url", &url, "protocol",
                       &protocol, "input_len", &input_len, "output_len", &output_len, "seed", &seed, "runs", &runs));
    buf title = {0};
    buf_printf(&title, "%s at %s over %s\n", model, url, protocol);
    if (json_is_null(input_len))
        buf_puts(&title, "Chat prompts");
    else
        buf_printf(&title, "%lld random tokens", json_integer_value(input_len));
    buf_printf(&title, " in, %d tokens out, seed %d\n\n", output_len, seed);
    terminal_print_prose(stdout, title.data, title.len, false);
    buf_free(&title);
    print_throughput(runs);
    putchar('\n');
    print_latency(runs);
    print_drafts(runs);
}
