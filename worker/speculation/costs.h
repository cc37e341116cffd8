/* What a step costs on this device now, learnt from the times of the steps themselves. A zeroed one knows nothing and
 * takes extra rows to be free, so that they get tried. */
#pragma once

#include <stdint.h>

enum { COST_BANDS = 24, COST_TERMS = COST_BANDS + 1 };

/* The sequences that a step decodes. */
typedef struct {
    int n_seqs;
    uint64_t n_tokens; /* Of context, in all. */
} cost_load;

/* Rows are nearly free while the weights' stream hides them, and then each costs its arithmetic. So a step's time is
 * taken as that of the plain step, plus a price for each further row that depends on its band of row counts. A Kalman
 * filter tracks these terms, which tells a change in the machine's load from a change in the rows. */
typedef struct {
    double ns[COST_TERMS]; /* The bands' prices, then the plain step. */
    double covariance[COST_TERMS][COST_TERMS];
    int n_seqs;                  /* Of that plain step; 0 until one is timed. */
    double context;              /* Their mean length when the prices were last put in doubt. */
    double draft_ns[COST_BANDS]; /* One pass of the MTP head, by the number of sequences. */
} costs;

/* A step in which every sequence decoded: its rows, and its time without the head's passes. */
void costs_saw_step(costs *c, cost_load load, int n_rows, double ns);
void costs_saw_draft(costs *c, int n_seqs, double ns);

double costs_of_rows(const costs *c, int from, int to); /* Of going from one row count to a higher one. */
double costs_of_plain_step(const costs *c, int n_seqs); /* 0 if none has been timed. */
double costs_of_draft(const costs *c, int n_seqs);
