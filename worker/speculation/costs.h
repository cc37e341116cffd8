/* A model of what a step costs on this device now, learnt from the times of the steps themselves. A zeroed one knows
 * nothing, and takes extra rows to be free so that they get tried. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { COST_BANDS = 24, COST_TERMS = COST_BANDS + 1 };

/* The sequences that a step decodes. */
typedef struct {
    int n_seqs;
    uint64_t n_tokens; /* Of context, in all. */
} cost_load;

/* A step's time is taken to be that of the plain step, which has no drafts, plus a price for each further row. The
 * price depends on the band of row counts that the row falls in, so the curve can have any shape:
 *
 * - In a dense model the first rows are nearly free, because streaming the weights hides them. Later ones each cost
 *   their arithmetic.
 * - In a mixture of experts the first rows are the dearest, because each wakes experts that no other row has chosen.
 *
 * Bands count all of a step's rows, since either effect depends on the total and not on how many sequences own them.
 * What a sequence costs beyond its row is part of the plain step, which is learnt anew when their number changes.
 *
 * A Kalman filter tracks these terms. It tells a change in the machine's load from a change in the rows.
 *
 * Trying a band can cost several steps' time. But rows are at their cheapest in a large step of a prompt, so such a
 * step sets a floor under the bands that have not been tried. */
typedef struct {
    double ns[COST_TERMS]; /* The bands' prices, then the plain step. */
    double covariance[COST_TERMS][COST_TERMS];
    int n_seqs;                  /* Of that plain step; 0 until one is timed. */
    double context;              /* The sequences' mean length when the prices were last made uncertain. */
    double draft_ns[COST_BANDS]; /* One pass of the drafter with weights, by the band of its number of rows. */
    bool is_timed[COST_BANDS];   /* Drafts have fallen in the band. */
    double floor_ns[COST_BANDS]; /* Until then, the least that its price is taken to be. */
    int n_prompt_rows;           /* The most rows that a step with a prompt has had, */
    double prompt_row_ns;        /* and the least time that such a step has taken for each. */
} costs;

/* Learns from a step in which every sequence decoded. Its time leaves out the drafter's passes. */
void costs_saw_step(costs *c, cost_load load, int n_rows, double ns);
void costs_saw_prompt(costs *c, int n_rows, double ns); /* Learns from a step with rows of a prompt. */
void costs_saw_draft(costs *c, int n_rows, double ns);  /* Learns from one pass of the drafter with weights. */

double costs_of_rows(const costs *c, int from, int to); /* Of going from one row count to a higher one. */
double costs_of_plain_step(const costs *c, int n_seqs); /* 0 if none has been timed. */
/* Of one pass. If none of this size has been timed, the first gives the least that it may take and the second the most.
 * Both are 0 until a pass of at most this size has been timed. */
double costs_of_draft(const costs *c, int n_rows);
double costs_of_draft_at_most(const costs *c, int n_rows);
