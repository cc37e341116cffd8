#include "tests/scheduler/simulator.h"

#include "common/error.h"
#include "common/util.h"

void sim_start(simulator *sim, sched_config config) {
    *sim = (simulator){.config = config, .sched = sched_new(&config)};
    sim->cells = mem_zalloc((size_t)config.n_pages * config.page_tokens, sizeof *sim->cells);
    sim->log = mem_zalloc(2 * (size_t)config.max_draft_rows, sizeof *sim->log);
}

void sim_stop(simulator *sim) {
    sched_reset_cache(sim->sched);
    sched_check(sim->sched);
    sched_stats stats = sched_statistics(sim->sched);
    CHECK(!stats.n_running && !stats.n_waiting && !stats.pages.n_promised && stats.pages.n_free == sim->config.n_pages);
    sched_free(sim->sched);
    free(sim->cells);
    free(sim->log);
}

sim_request *sim_request_new(void) { return mem_zalloc(1, sizeof(sim_request)); }

void sim_append(sim_request *r, const uint32_t *tokens, uint32_t n) {
    for (uint32_t i = 0; i < n; i++) vec_push(&r->request.tokens, tokens[i]);
}

void sim_append_random(sim_request *r, uint64_t seed, uint32_t n) {
    for (uint32_t i = 0; i < n; i++) vec_push(&r->request.tokens, rng_below(&seed, SIM_VOCAB));
}

void sim_add(simulator *sim, sim_request *r, uint32_t max_tokens) {
    r->n_prompt = (uint32_t)r->request.tokens.n;
    r->request.max_length = r->n_prompt + max_tokens;
    sched_add(sim->sched, &r->request);
}

void sim_request_free(sim_request *r) {
    CHECK(r->request.phase == SCHED_OUTSIDE);
    free(r->request.tokens.at);
    free(r);
}

static uint64_t *page_cells(const simulator *sim, kv_page page) {
    CHECK(page < sim->config.n_pages);
    return sim->cells + (size_t)page * sim->config.page_tokens;
}

static uint64_t *kv_cell(const simulator *sim, const sched_request *r, uint32_t position) {
    CHECK(position / sim->config.page_tokens < r->pages.n);
    return page_cells(sim, r->pages.at[position / sim->config.page_tokens]) + position % sim->config.page_tokens;
}

static uint64_t chain(uint64_t hash, uint32_t token) {
    hash ^= token;
    return rng_next(&hash);
}

static void write_state(const simulator *sim, const kv_page *pages, uint64_t hash) {
    for (uint32_t i = 0; i < sim->config.state_pages; i++)
        for (uint32_t j = 0; j < sim->config.page_tokens; j++) page_cells(sim, pages[i])[j] = ~hash + i;
}

/* With an MTP head, what is stored at a position depends on the next token too. */
static uint64_t kv_value(const simulator *sim, uint64_t hash, uint32_t next_token) {
    return sim->config.max_chain ? chain(hash, next_token) : hash;
}

/* Checks all that the item reads, and returns the hash of its history. */
static uint64_t read_history(const simulator *sim, const sched_item *item) {
    const sched_request *r = item->request;
    uint32_t state_at = item->position - item->n_replay;
    uint64_t hash = r->tenant[0], state = 0;
    for (uint32_t at = 0; at < item->position; at++) {
        hash = chain(hash, r->tokens.at[at]);
        CHECK(*kv_cell(sim, r, at) == kv_value(sim, hash, r->tokens.at[at + 1]));
        if (at < state_at)
            state = hash;
        else
            CHECK(sim->log[item->log_in + at - state_at] == hash);
    }
    CHECK(!sim->config.state_pages || !item->state_in == !item->position);
    for (uint32_t i = 0; item->state_in && i < sim->config.state_pages; i++)
        CHECK(page_cells(sim, item->state_in[i])[0] == ~state + i);
    return hash;
}

/* Answers the item from the hash after its last known token. Rejected drafts and the head's chain leave rubbish. */
static void sample(simulator *sim, sched_item *item, uint64_t hash) {
    const sim_request *r = (sim_request *)item->request;
    uint32_t at = item->position + item->n_rows - item->n_drafts, n_accepted = MIN(item->n_drafts, r->n_right);
    uint32_t end =
        MIN(at + item->n_drafts + sim->config.max_chain, (uint32_t)r->request.pages.n * sim->config.page_tokens);
    CHECK(at + item->n_drafts <= end);
    for (uint32_t i = at; i < end; i++) *kv_cell(sim, &r->request, i) = 0;
    for (uint32_t i = 0; i < item->n_drafts; i++) sim->log[item->log_out + i] = 0;
    for (uint32_t i = 0; i <= n_accepted; i++) {
        uint32_t token = hash % SIM_VOCAB;
        item->tokens[item->n_tokens++] = r->poisoned && i == n_accepted ? SCHED_NO_TOKEN : (int32_t)token;
        *kv_cell(sim, &r->request, at - 1 + i) = kv_value(sim, hash, token);
        hash = chain(hash, token);
        if (i < n_accepted) sim->log[item->log_out + i] = hash;
    }
}

static void compute(simulator *sim, const sched_batch *batch, sched_item *item) {
    sim_request *r = (sim_request *)item->request;
    const id_vec *tokens = &r->request.tokens;
    uint32_t n_known = item->n_rows - item->n_drafts;
    CHECK(n_known && n_known <= sim->config.max_chunk);
    if (item->fresh && !r->n_starts++) r->n_cached = item->position, r->first_step = sim->n_steps;
    r->n_rows += item->n_rows;

    uint64_t hash = read_history(sim, item);
    const sched_snapshot *snapshot = item->snapshots;
    for (uint32_t i = 0, at = item->position; i < n_known; i++, at++) {
        hash = chain(hash, tokens->at[at]);
        *kv_cell(sim, &r->request, at) = kv_value(sim, hash, at + 1 < tokens->n ? tokens->at[at + 1] : 0);
        if (snapshot < item->snapshots + item->n_snapshots && snapshot->n_rows == i + 1)
            write_state(sim, batch->snapshot_pages.at + snapshot++->state, hash);
    }
    CHECK(snapshot == item->snapshots + item->n_snapshots);
    write_state(sim, r->request.state.at, hash);
    if (item->samples) sample(sim, item, hash);
}

bool sim_step(simulator *sim) {
    sched_batch *batch = sched_plan(sim->sched);
    sched_check(sim->sched);
    if (!batch) return false;
    CHECK(batch->n_rows <= sim->config.max_rows && batch->n_items <= sim->config.max_seqs);
    sched_item *end = batch->items + batch->n_items;
    for (const sched_item *item = batch->items; item < end; item++)
        for (uint32_t i = 0; item->copies && i < sim->config.page_tokens; i++)
            page_cells(sim, item->copy_to)[i] = page_cells(sim, item->copy_from)[i];
    for (sched_item *item = batch->items; item < end; item++) compute(sim, batch, item);
    sched_commit(sim->sched);
    sched_check(sim->sched);
    for (const sched_item *item = batch->items; item < end; item++)
        ((sim_request *)item->request)->finish = item->finish;
    sim->n_steps++;
    return true;
}

void sim_drain(simulator *sim) {
    while (sim_step(sim)) continue;
}
