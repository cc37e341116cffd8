/* The tokens that the MTP head may draft. Its output matrix is most of a draft's cost, and few tokens make up most
 * text: a vocabulary's first, which its merges put in order of frequency, and those of the language and topic in hand.
 * So the list holds the first SHORTLIST_COMMON tokens, and the runs of OP_ALIGN in which one has lately been computed.
 */
#pragma once

#include "kernels/ops.h"

enum { SHORTLIST_COMMON = 32768, SHORTLIST_RECENT_RUNS = 1024 };

typedef struct {
    uint8_t *runs; /* As draft_logits reads them. */
    uint32_t first_token, n_runs;
    int n_recent;
} shortlist;

/* For a rank's own tokens. runs has room for them, and outlives the list. */
shortlist shortlist_make(uint8_t *runs, int first_token, int n_tokens);
bool shortlist_note(shortlist *s, const uint32_t *tokens, int n); /* Returns whether the runs changed. */
