#include "worker/speculation/drafter.h"

#include "common/util.h"

#include <math.h>

void draft_from_head(const id_vec *tokens, const op_outcome *outcome, void **memory, proposal *out) {
    (void)tokens, (void)memory;
    for (; out->n < outcome->n_drafted; out->n++) {
        out->tokens[out->n] = outcome->drafts[out->n];
        out->confidence[out->n] = expf(outcome->logprobs[out->n]);
    }
}

/* The long key finds a real repeat among many short coincidences. */
static const uint32_t key_lengths[] = {8, 2};
enum { N_KEYS = COUNT_OF(key_lengths), LONGEST_MATCH = 48, MIN_SLOTS = 512 };

/* Where each recent run of tokens last ended, by its hash. A collision only loses a guess. */
typedef struct {
    uint32_t n_slots;
    uint32_t n_indexed;
    uint32_t distance; /* Back to the source of the last proposal, which a long copy goes on matching. */
    uint32_t ends[];   /* [N_KEYS][n_slots] */
} context_index;

static uint32_t *slot(context_index *index, int key, const uint32_t *end) {
    uint64_t hash = 0;
    for (const uint32_t *token = end - key_lengths[key]; token < end; token++)
        hash = (hash + *token + 1) * 0x9e3779b97f4a7c15u;
    return &index->ends[(size_t)key * index->n_slots + ((hash >> 32) * index->n_slots >> 32)];
}

/* Indexes every run that has a token after it. */
static context_index *catch_up(context_index *index, const id_vec *tokens) {
    if (!index || index->n_slots < tokens->n) {
        free(index);
        uint32_t n_slots = (uint32_t)MAX(MIN_SLOTS, 2 * tokens->n);
        index = mem_zalloc(1, sizeof *index + (size_t)N_KEYS * n_slots * sizeof *index->ends);
        index->n_slots = n_slots;
    }
    for (; index->n_indexed < tokens->n; index->n_indexed++)
        for (int key = 0; key < N_KEYS; key++)
            if (index->n_indexed >= key_lengths[key])
                *slot(index, key, tokens->at + index->n_indexed) = index->n_indexed;
    return index;
}

static uint32_t match_length(const id_vec *tokens, uint32_t end) {
    uint32_t n = 0;
    while (n < MIN(end, LONGEST_MATCH) && tokens->at[end - 1 - n] == tokens->at[tokens->n - 1 - n]) n++;
    return n;
}

void draft_from_context(const id_vec *tokens, const op_outcome *outcome, void **memory, proposal *out) {
    (void)outcome;
    context_index *index = *memory = catch_up(*memory, tokens);
    uint32_t n = (uint32_t)tokens->n, source = index->distance ? n - index->distance : 0;
    uint32_t length = match_length(tokens, source);
    for (int key = 0; key < N_KEYS; key++) {
        uint32_t end = n >= key_lengths[key] ? *slot(index, key, tokens->at + n) : 0, here = match_length(tokens, end);
        if (here > length) source = end, length = here;
    }
    if (length < key_lengths[N_KEYS - 1]) return;

    index->distance = n - source;
    for (; out->n < OP_MAX_DRAFTS; out->n++, length++) {
        out->tokens[out->n] = source + out->n < n ? tokens->at[source + out->n] : out->tokens[out->n - index->distance];
        out->confidence[out->n] = (float)length / (float)(length + 3);
    }
}

/* The text is certain, but the model may cut it into other tokens. */
void draft_from_grammar(matcher *grammar, proposal *out) {
    out->n = (int)matcher_forced(grammar, out->tokens, OP_MAX_DRAFTS);
    for (int i = 0; i < out->n; i++) out->confidence[i] = i + 1 < out->n ? 0.95f : 0.8f;
}

void draft_keep_allowed(matcher *grammar, proposal *p) {
    int n = 0;
    if (matcher_is_slow(grammar)) p->n = 0; /* Each draft would need a mask, and the whole batch waits for those. */
    while (n < p->n && matcher_advance(grammar, p->tokens[n])) n++;
    matcher_rollback(grammar, (uint32_t)n);
    p->n = n;
}
