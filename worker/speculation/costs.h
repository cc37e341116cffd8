/* What a step costs on this device now, learnt from the times of the steps themselves. A zeroed one knows nothing and
 * takes extra rows to be free, so that they get tried. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { COST_BANDS = 32, COST_CONTEXTS = 8 };

typedef struct {
    double ns;
    int n_seen;
} cost_estimate;

typedef struct {
    int n_seqs;
    int context; /* costs_context of their mean length. */
} cost_load;

/* Rows are nearly free while the weights' stream hides them, and then each costs its arithmetic. So the price of one
 * more row is kept for each band of row counts. */
typedef struct {
    cost_estimate row[COST_CONTEXTS][COST_BANDS];
    cost_estimate draft[COST_BANDS]; /* One pass of the MTP head, by the number of sequences. */
    cost_load last_load;
    int last_rows;
    double last_ns;
    double plain_ns; /* The last load's step with no drafts; 0 until one is timed. */
} costs;

int costs_context(uint64_t n_tokens);

/* A step in which every sequence decoded: its rows, and its time without the head's passes. */
void costs_saw_step(costs *c, cost_load load, int n_rows, double ns);
void costs_saw_draft(costs *c, int n_seqs, double ns);

double costs_of_rows(const costs *c, int context, int from, int to); /* Of going from one row count to another. */
double costs_of_plain_step(const costs *c, cost_load load);
double costs_of_draft(const costs *c, int n_seqs);
