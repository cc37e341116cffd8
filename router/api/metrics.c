#include "router/api/metrics.h"

#include "router/output/utf8_stream.h"

#include <inttypes.h>
#include <string.h>

static const double bounds[HISTOGRAM_BOUNDS] = {1,   2,   5,   10,  20,  50,  100, 200, 500, 1e3,
                                                2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5, 1e6};

void histogram_add(histogram *h, double value) {
    size_t i = 0;
    while (i < HISTOGRAM_BOUNDS && value > bounds[i]) i++;
    h->counts[i]++;
    h->sum += value;
}

void metrics_count_drafts(metrics *m, const Pb__Output *output) {
    for (size_t i = 0; i < output->drafted; i++) {
        m->drafted[i]++;
        m->accepted[i] += i + 1 < output->n_tokens;
    }
}

typedef struct {
    buf *out;
    buf label; /* model_name="..." */
} page;

static void write_label(const char *name, buf *label) {
    utf8_stream stream = {0};
    buf_puts(label, "model_name=\"");
    for (const char *p = name; *p; p++) {
        if (strchr("\\\"\n", *p)) utf8_stream_feed(&stream, "\\", 1, label);
        utf8_stream_feed(&stream, *p == '\n' ? "n" : p, 1, label);
    }
    utf8_stream_feed(&stream, "\"", 1, label);
}

static void describe(page *p, const char *name, const char *type, const char *help) {
    buf_printf(p->out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static void gauge(page *p, const char *name, double value, const char *help) {
    describe(p, name, "gauge", help);
    buf_printf(p->out, "%s{%s} %.10g\n", name, p->label.data, value);
}

static void counter(page *p, const char *name, uint64_t value, const char *help) {
    describe(p, name, "counter", help);
    buf_printf(p->out, "%s{%s} %" PRIu64 "\n", name, p->label.data, value);
}

static void buckets(page *p, const char *name, const histogram *h, double per_unit, const char *help) {
    describe(p, name, "histogram", help);
    const char *label = p->label.data;
    uint64_t n = 0;
    for (size_t i = 0; i < HISTOGRAM_BOUNDS; i++) {
        n += h->counts[i];
        buf_printf(p->out, "%s_bucket{%s,le=\"%.10g\"} %" PRIu64 "\n", name, label, bounds[i] / per_unit, n);
    }
    n += h->counts[HISTOGRAM_BOUNDS];
    buf_printf(p->out, "%s_bucket{%s,le=\"+Inf\"} %" PRIu64 "\n", name, label, n);
    buf_printf(p->out, "%s_sum{%s} %.15g\n%s_count{%s} %" PRIu64 "\n", name, label, h->sum / per_unit, name, label, n);
}

static void write_fleet(page *p, const fleet_totals *t) {
    gauge(p, "vllm:num_requests_running", t->running, "Requests that workers are running.");
    gauge(p, "vllm:num_requests_waiting", t->queued + t->waiting, "Requests waiting in the router or at a worker.");
    gauge(p, "vllm:kv_cache_usage_perc", t->pages ? (double)t->reserved_pages / t->pages : 0,
          "The share of the pool that is reserved, from 0 to 1.");
    counter(p, "vllm:num_preemptions_total", t->parks, "Times that a request was parked.");
    gauge(p, "ballast:workers", t->workers, "Workers that are ready.");
    gauge(p, "ballast:queued_requests", t->queued, "Requests waiting in the router.");
    gauge(p, "ballast:pool_pages", t->pages, "Pages in the workers' pools.");
    gauge(p, "ballast:pool_reserved_pages", t->reserved_pages, "Pages held by running requests or promised to them.");
    gauge(p, "ballast:pool_cached_pages", t->cached_pages, "Pages held by the prefix cache alone.");
    counter(p, "ballast:steps_total", t->steps, "Steps that workers have run.");
    counter(p, "ballast:tokens_without_snapshot_total", t->tokens_without_snapshot,
            "Prompt tokens with cached KV that were computed again for lack of a state snapshot.");
    counter(p, "ballast:lost_workers_total", t->lost_workers, "Workers that closed their link or fell silent.");
    counter(p, "ballast:failovers_total", t->failovers, "Requests queued again after losing their worker.");
}

static void write_requests(page *p, const metrics *m) {
    static const char *const reasons[] = {"stop", "length", "abort", "error"};
    const uint64_t counts[] = {m->stopped, m->at_length, m->cancelled, m->failed};
    describe(p, "vllm:request_success_total", "counter", "Requests that have ended, by reason.");
    for (size_t i = 0; i < sizeof counts / sizeof *counts; i++)
        buf_printf(p->out, "vllm:request_success_total{%s,finished_reason=\"%s\"} %" PRIu64 "\n", p->label.data,
                   reasons[i], counts[i]);
    counter(p, "ballast:refused_requests_total", m->refused, "Requests turned away with 503.");
    counter(p, "ballast:rejected_requests_total", m->rejected, "Requests turned away with a 4xx status.");
    counter(p, "vllm:prompt_tokens_total", m->prompt_tokens, "Prompt tokens of the requests that started.");
    counter(p, "vllm:generation_tokens_total", m->generated_tokens, "Tokens generated.");
    counter(p, "vllm:prefix_cache_queries_total", m->prompt_tokens, "Prompt tokens looked up in the prefix cache.");
    counter(p, "vllm:prefix_cache_hits_total", m->cached_tokens, "Prompt tokens found in the prefix cache.");
    buckets(p, "vllm:request_queue_time_seconds", &m->queue_ms, 1e3, "From arrival until a worker reports the start.");
    buckets(p, "vllm:time_to_first_token_seconds", &m->first_token_ms, 1e3, "From arrival to the first token.");
    buckets(p, "vllm:inter_token_latency_seconds", &m->between_tokens_ms, 1e3, "Between one output and the next.");
    buckets(p, "vllm:request_time_per_output_token_seconds", &m->per_token_ms, 1e3,
            "A request's mean time for each token after the first.");
    buckets(p, "vllm:e2e_request_latency_seconds", &m->whole_ms, 1e3, "From arrival to the last token.");
    buckets(p, "vllm:request_prompt_tokens", &m->prompt_length, 1, "Prompt lengths of finished requests.");
    buckets(p, "vllm:request_generation_tokens", &m->output_length, 1, "Output lengths of finished requests.");
}

static uint64_t by_position(page *p, const char *name, const uint64_t *counts, const char *help) {
    uint64_t sum = 0;
    describe(p, name, "counter", help);
    for (int i = 0; i < LINK_MAX_DRAFTS; sum += counts[i++])
        buf_printf(p->out, "%s{%s,position=\"%d\"} %" PRIu64 "\n", name, p->label.data, i, counts[i]);
    return sum;
}

static void write_speculation(page *p, const metrics *m) {
    uint64_t drafted =
        by_position(p, "ballast:draft_tokens_per_pos_total", m->drafted, "Drafts verified, by position.");
    uint64_t accepted = by_position(p, "vllm:spec_decode_num_accepted_tokens_per_pos_total", m->accepted,
                                    "Drafts accepted, by position.");
    counter(p, "vllm:spec_decode_num_drafts_total", m->drafted[0], "Rounds in which a request verified any draft.");
    counter(p, "vllm:spec_decode_num_draft_tokens_total", drafted, "Drafts verified.");
    counter(p, "vllm:spec_decode_num_accepted_tokens_total", accepted, "Drafts accepted.");
}

void metrics_write(const metrics *m, const fleet *f, buf *out) {
    page p = {.out = out};
    const fleet_model *first = fleet_next_model(f, NULL);
    write_label(first ? first->name : "", &p.label);
    fleet_totals totals = fleet_count(f);
    write_fleet(&p, &totals);
    write_requests(&p, m);
    write_speculation(&p, m);
    buf_free(&p.label);
}
