/* Speculation's counts, by position in a round. As JSON they are {"drafted": [...], "accepted": [...]}. */
#pragma once

#include "admin/routerctl/terminal.h"

enum { DRAFT_POSITIONS = 32 };

typedef struct {
    double drafted[DRAFT_POSITIONS], accepted[DRAFT_POSITIONS];
} draft_counts;

void drafts_accumulate(draft_counts *sum, const draft_counts *more, int sign);
json_t *drafts_describe(const draft_counts *counts); /* null if nothing was drafted. */

/* Adds to a table of two columns, unless nothing was drafted. */
void drafts_add_rows(table *t, const char *title, const json_t *counts);
