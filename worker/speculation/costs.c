#include "worker/speculation/costs.h"

#include "common/util.h"

#include <math.h>

enum { PLAIN = COST_BANDS };

/* Band b holds the counts above edges[b], up to edges[b + 1]. */
static const int edges[COST_BANDS + 1] = {0,  2,  3,  4,  5,   6,   8,   10,  12,  16,   20,   24,     32,
                                          40, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, INT_MAX};

/* The filter's standard deviations, as shares of a step's time: the noise in one timing, and how far the true plain
 * step and the true prices drift from one step to the next. */
#define NOISE 0.03
#define PLAIN_DRIFT 0.005
#define PRICE_DRIFT 0.002
#define NEIGHBOUR_LIKENESS 0.95 /* The correlation between the prices of adjacent bands. */
#define SHORT_CONTEXT 1024.0    /* Below this, attention adds little to a row. */

/* A slow step may have been interrupted, so its noise is taken to be at least this share of its excess. It then moves
 * the estimates little and leaves them uncertain, and a later timing can put them right. */
#define INTERRUPTION 0.5

static int overlap(int band, int from, int to) { return MAX(0, MIN(to, edges[band + 1]) - MAX(from, edges[band])); }

static int band_of(int count) {
    int band = 0;
    while (edges[band + 1] < count) band++;
    return band;
}

static double price_of(const costs *c, int band) {
    return c->is_timed[band] ? c->ns[band] : fmax(c->ns[band], c->floor_ns[band]);
}

double costs_of_rows(const costs *c, int from, int to) {
    double ns = 0;
    for (int band = band_of(from + 1); edges[band] < to; band++) ns += overlap(band, from, to) * price_of(c, band);
    return fmax(0, ns);
}

double costs_of_plain_step(const costs *c, int n_seqs) {
    if (!c->n_seqs) return 0;
    if (n_seqs >= c->n_seqs) return c->ns[PLAIN] + costs_of_rows(c, c->n_seqs, n_seqs);
    return fmax(c->ns[PLAIN] * n_seqs / c->n_seqs, c->ns[PLAIN] - costs_of_rows(c, n_seqs, c->n_seqs));
}

/* Adds this much uncertainty to every price. */
static void doubt_prices(costs *c, double ns) {
    for (int i = 0; i < COST_BANDS; i++) {
        double variance = ns * ns;
        for (int j = i; j < COST_BANDS; j++, variance *= NEIGHBOUR_LIKENESS)
            c->covariance[j][i] = c->covariance[i][j] += variance;
    }
}

/* The next timing decides the plain step. It is still compared with what the old estimates expect, so that if it was
 * interrupted, later timings correct the plain step and not the prices. */
static void forget_plain_step(costs *c, int n_seqs, double ns) {
    for (int i = 0; i < COST_TERMS; i++) c->covariance[i][PLAIN] = c->covariance[PLAIN][i] = 0;
    c->covariance[PLAIN][PLAIN] = 100 * ns * ns;
    c->ns[PLAIN] = c->n_seqs ? costs_of_plain_step(c, n_seqs) : ns;
    c->n_seqs = n_seqs;
}

/* The filter's update for one timing, whose expected value is the weighted sum of the terms. */
static void observe(costs *c, const double *weights, double ns) {
    double gain[COST_TERMS] = {0}, predicted = 0, variance = 0;
    for (int i = 0; i < COST_TERMS; i++) {
        for (int j = 0; j < COST_TERMS; j++) gain[i] += c->covariance[i][j] * weights[j];
        predicted += weights[i] * c->ns[i];
        variance += weights[i] * gain[i];
    }
    double error = ns - predicted;
    variance += pow(fmax(NOISE * fmin(ns, predicted), INTERRUPTION * error), 2);
    for (int i = 0; i < COST_TERMS; i++) {
        c->ns[i] += gain[i] * error / variance;
        for (int j = 0; j < COST_TERMS; j++) c->covariance[i][j] -= gain[i] * gain[j] / variance;
    }
}

/* Gives each band the floor at which no step that ends in it has cheaper rows than a prompt has had. */
static void set_floors(costs *c) {
    double row_ns = fmin(c->prompt_row_ns, c->ns[PLAIN] / c->n_seqs);
    for (int band = band_of(c->n_seqs + 1); edges[band] < c->n_prompt_rows; band++) {
        int first = MAX(edges[band], c->n_seqs), end = MIN(edges[band + 1], c->n_prompt_rows);
        if (first < end)
            c->floor_ns[band] = fmin((end * row_ns - costs_of_plain_step(c, first)) / (end - first), row_ns);
    }
}

void costs_saw_step(costs *c, cost_load load, int n_rows, double ns) {
    double context = fmax(SHORT_CONTEXT, (double)load.n_tokens / load.n_seqs), row_ns = ns / n_rows;
    bool moved = context > 1.5 * c->context || c->context > 1.5 * context;
    /* A timing far below the estimate shows that the estimate came from an interrupted step. */
    if (moved || load.n_seqs != c->n_seqs || ns < c->ns[PLAIN] / 1.25) forget_plain_step(c, load.n_seqs, ns);
    if (moved) c->context = context;
    doubt_prices(c, moved ? row_ns / 2 : PRICE_DRIFT * row_ns);
    c->covariance[PLAIN][PLAIN] += pow(PLAIN_DRIFT * ns, 2);

    double weights[COST_TERMS] = {[PLAIN] = 1};
    for (int band = 0; band < COST_BANDS; band++) {
        weights[band] = overlap(band, load.n_seqs, n_rows);
        if (!weights[band]) continue;
        c->ns[band] = price_of(c, band);
        c->is_timed[band] = true;
    }
    observe(c, weights, ns);
    c->ns[PLAIN] = fmax(c->ns[PLAIN], row_ns * load.n_seqs / 2);
    set_floors(c);
}

void costs_saw_prompt(costs *c, int n_rows, double ns) {
    c->prompt_row_ns = fmin(ns / n_rows, c->n_prompt_rows ? c->prompt_row_ns : INFINITY);
    c->n_prompt_rows = MAX(c->n_prompt_rows, n_rows);
}

void costs_saw_draft(costs *c, int n_rows, double ns) {
    double *estimate = &c->draft_ns[band_of(n_rows)];
    *estimate = *estimate && ns > *estimate / 1.25 ? *estimate + fmin(ns - *estimate, *estimate) / 8 : ns;
}

/* The band of n_rows, or else the nearest below it in which a pass has been timed. */
static int timed_draft_band(const costs *c, int n_rows) {
    int band = band_of(n_rows);
    while (band && !c->draft_ns[band]) band--;
    return band;
}

double costs_of_draft(const costs *c, int n_rows) { return c->draft_ns[timed_draft_band(c, n_rows)]; }

double costs_of_draft_at_most(const costs *c, int n_rows) {
    int band = timed_draft_band(c, n_rows);
    return c->draft_ns[band] * (band == band_of(n_rows) ? 1 : (double)n_rows / (edges[band] + 1));
}
