#include "worker/speculation/costs.h"

#include "common/util.h"

#include <math.h>

/* Band b holds the counts above edges[b], up to edges[b + 1]. */
static const int edges[COST_BANDS + 1] = {0,   1,   2,   3,   4,   5,   6,   7,    8,    10,   12,
                                          14,  16,  20,  24,  28,  32,  40,  48,   56,   64,   96,
                                          128, 160, 192, 256, 384, 512, 768, 1024, 2048, 4096, INT_MAX};

/* An estimate follows its first few samples closely, and then takes one slow step for noise. */
enum { SETTLED = 4, MEMORY = 12 };

int costs_context(uint64_t n_tokens) {
    int context = 0;
    for (; n_tokens > 2048 && context < COST_CONTEXTS - 1; n_tokens /= 2) context++;
    return context;
}

static int overlap(int band, int from, int to) { return MAX(0, MIN(to, edges[band + 1]) - MAX(from, edges[band])); }

static int band_of(int count) {
    int band = 0;
    while (edges[band + 1] < count) band++;
    return band;
}

/* Neither more rows nor more context makes a row cheaper, so what is known below is a hopeful guess. */
static double known_below(const cost_estimate *bands, int band) {
    while (band && !bands[band].n_seen) band--;
    return bands[band].ns;
}

static double row_ns(const costs *c, int context, int band) {
    if (c->row[context][band].n_seen) return c->row[context][band].ns;
    double guess = known_below(c->row[context], band);
    return context ? fmax(guess, row_ns(c, context - 1, band)) : guess;
}

double costs_of_rows(const costs *c, int context, int from, int to) {
    if (to < from) return -costs_of_rows(c, context, to, from);
    double ns = 0;
    for (int band = band_of(from + 1); edges[band] < to; band++)
        ns += overlap(band, from, to) * row_ns(c, context, band);
    return ns;
}

static void learn(cost_estimate *e, double guess, double error, double limit) {
    if (e->n_seen >= SETTLED) error = fmax(-limit, fmin(error, limit));
    e->n_seen = MIN(e->n_seen + 1, MEMORY);
    e->ns = fmax(0, guess + error / e->n_seen);
}

/* Two steps in a row under one load differ only by their rows, whatever else the machine is doing. The error in the
 * predicted difference is shared among the bands between them by least squares. */
static void learn_rows(costs *c, int context, int from, int to, double ns, double limit) {
    double error = ns - costs_of_rows(c, context, from, to), norm = 0;
    int first = band_of(from + 1), last = band_of(to);
    for (int band = first; band <= last; band++) norm += pow(overlap(band, from, to), 2);
    for (int band = last; band >= first; band--) {
        double share = overlap(band, from, to) / norm;
        learn(&c->row[context][band], row_ns(c, context, band), error * share, limit * share);
    }
}

void costs_saw_step(costs *c, cost_load load, int n_rows, double ns) {
    bool same = load.n_seqs == c->last_load.n_seqs && load.context == c->last_load.context;
    double limit = fmin(ns, c->last_ns) / 4;
    if (same && n_rows > c->last_rows) learn_rows(c, load.context, c->last_rows, n_rows, ns - c->last_ns, limit);
    if (same && n_rows < c->last_rows) learn_rows(c, load.context, n_rows, c->last_rows, c->last_ns - ns, limit);
    double plain = fmax(ns - costs_of_rows(c, load.context, load.n_seqs, n_rows), ns * load.n_seqs / n_rows);
    c->plain_ns = same ? c->plain_ns + fmin(plain - c->plain_ns, c->plain_ns) / 4 : plain;
    c->last_load = load;
    c->last_rows = n_rows;
    c->last_ns = ns;
}

double costs_of_plain_step(const costs *c, cost_load load) {
    if (!c->plain_ns) return 0;
    double least = c->plain_ns * MIN(load.n_seqs, c->last_load.n_seqs) / c->last_load.n_seqs;
    return fmax(least, c->plain_ns + costs_of_rows(c, load.context, c->last_load.n_seqs, load.n_seqs));
}

void costs_saw_draft(costs *c, int n_seqs, double ns) {
    cost_estimate *e = &c->draft[band_of(n_seqs)];
    learn(e, e->ns, ns - e->ns, e->ns);
}

double costs_of_draft(const costs *c, int n_seqs) { return known_below(c->draft, band_of(n_seqs)); }
