/* How attention's work is divided among blocks. It is decided on the device, since a graph fixes the grid.
 *
 * A sequence's pages are cut into splits by absolute position alone. A row's result is always its splits' results
 * folded first to last, but a sequence can get there in two ways, with the same bits:
 *   whole:  one task walks all the splits for its queries, and folds as it goes;
 *   spread: each split is a task, which leaves its results in slots for the merge kernel to fold.
 * The queries of a sequence and KV head are numbered row * group + head in the group; a task takes a tile of them. */
#pragma once

#include "kernels/cuda/launch.cuh"

/* ---- Splits ----
 *
 * They are n pages long up to page 8 n^2, for n = 2, 4, 8, ...: 16 splits at 1k positions, 56 at 8k and 248 at 128k.
 * So no split is a large share of a long context, and yet they stay few. */

constexpr int SHORTEST_SPLIT = 2;

static __host__ __device__ __forceinline__ int tier_end(int split_pages) { return 8 * split_pages * split_pages; }

static __host__ __device__ __forceinline__ int split_pages_at(int page) {
    int n = SHORTEST_SPLIT;
    while (page >= tier_end(n)) n *= 2;
    return n;
}

static __host__ __device__ __forceinline__ int count_splits(int n_positions) {
    int n_pages = DIV_UP(n_positions, OP_PAGE_TOKENS), n_splits = 0;
    for (int n = SHORTEST_SPLIT, start = 0; start < n_pages; start = tier_end(n), n *= 2)
        n_splits += DIV_UP(MIN(n_pages, tier_end(n)) - start, n);
    return n_splits;
}

static __device__ __forceinline__ int split_first_page(int split) {
    int n = SHORTEST_SPLIT, start = 0;
    for (; start + split * n >= tier_end(n); start = tier_end(n), n *= 2) split -= (tier_end(n) - start) / n;
    return start + split * n;
}

/* ---- The plan ---- */

/* A spread sequence's slots are [row][head][n_splits]. */
struct __align__(16) seq_plan {
    int first_task, n_tasks;
    int first_slot; /* OP_NONE for a whole sequence. */
    int n_splits;
};

struct __align__(16) spread_row {
    int row, first_slot;
    int head_slots; /* From one head's slots to the next. */
    int n_splits;   /* That this row reaches. */
};

struct plan_counts {
    int n_tasks, n_spread_rows;
    int n_tickets; /* Tasks claimed beyond each block's first. */
};

struct attention_plan {
    int n_kv_heads, group;
    int tile_queries, n_blocks; /* Of the kernel that runs the tasks. */
    int n_slots;
    plan_counts *counts;
    seq_plan *seqs;          /* [n_seqs] */
    spread_row *spread_rows; /* [n_rows] */
};

struct attention_task {
    int first_row, position, kv; /* The sequence's. */
    int kv_head;
    int first_query, end_query;
    int first_page, end_page; /* There may be none. */
    int end_position;         /* One past the last query's. */
    int first_slot; /* For this split, of the sequence's first row and head; OP_NONE if whole, where split is 0. */
    int head_slots;
};

/* In shared memory. */
struct plan_tally {
    unsigned long long n_page_visits, n_slots;
    int n_whole_tasks, n_spread_tasks, n_spread_rows;
};

static __device__ __forceinline__ int count_tiles(const attention_plan &plan, const op_seq &seq) {
    return DIV_UP(seq.n_rows * plan.group, plan.tile_queries);
}

static __device__ __forceinline__ int count_pages(const op_seq &seq) {
    return DIV_UP(seq.position + seq.n_rows, OP_PAGE_TOKENS);
}

/* In units of one visit to a page, a spread task costs about 2 to start and 1 for each 16 queries' slots. That adds
 * some fraction to a block's share of the step, and pays if a whole task would run for longer than the addition. */
static __device__ __forceinline__ bool worth_spreading(const attention_plan &plan, const op_seq &seq, int n_splits,
                                                       float block_share) {
    float task_cost = 2 + min(seq.n_rows * plan.group, plan.tile_queries) / 16.0f, n_pages = count_pages(seq);
    return n_splits > 1 && n_pages > block_share * (n_splits * task_cost / n_pages);
}

/* first_task counts among the tasks of the same kind. A sequence that finds no room for its slots stays whole. */
static __device__ __forceinline__ seq_plan plan_sequence(const attention_plan &plan, const op_seq &seq,
                                                         plan_tally *tally) {
    int n_tasks = count_tiles(plan, seq) * plan.n_kv_heads, n_splits = count_splits(seq.position + seq.n_rows);
    int row_slots = plan.n_kv_heads * plan.group * n_splits;
    unsigned long long n_slots = (unsigned long long)seq.n_rows * row_slots, room = plan.n_slots, first_slot = room;
    if (n_slots <= room && worth_spreading(plan, seq, n_splits, (float)tally->n_page_visits / plan.n_blocks))
        first_slot = atomicAdd(&tally->n_slots, n_slots);
    if (first_slot + n_slots > room) return {atomicAdd(&tally->n_whole_tasks, n_tasks), n_tasks, OP_NONE, 1};

    spread_row *rows = plan.spread_rows + atomicAdd(&tally->n_spread_rows, seq.n_rows);
    for (int i = 0; i < seq.n_rows; i++)
        rows[i] = {seq.first_row + i, (int)first_slot + i * row_slots, n_splits, count_splits(seq.position + i + 1)};
    return {atomicAdd(&tally->n_spread_tasks, n_tasks * n_splits), n_tasks * n_splits, (int)first_slot, n_splits};
}

/* By one block. Long tasks come first: whole before spread, late tiles and splits before early ones. */
static __device__ __forceinline__ void make_plan(const attention_plan &plan, const op_batch &batch, plan_tally *tally) {
    if (threadIdx.x == 0) *tally = {};
    __syncthreads();
    for (int s = threadIdx.x; s < batch.n_seqs; s += blockDim.x) {
        const op_seq &seq = batch.seqs[s];
        if (!seq.n_rows) continue;
        unsigned long long n_walks = count_tiles(plan, seq) * plan.n_kv_heads;
        atomicAdd(&tally->n_page_visits, n_walks * count_pages(seq));
    }
    __syncthreads();
    for (int s = threadIdx.x; s < batch.n_seqs; s += blockDim.x)
        plan.seqs[s] = batch.seqs[s].n_rows ? plan_sequence(plan, batch.seqs[s], tally) : seq_plan{0, 0, OP_NONE, 0};
    __syncthreads();
    for (int s = threadIdx.x; s < batch.n_seqs; s += blockDim.x)
        if (plan.seqs[s].first_slot != OP_NONE) plan.seqs[s].first_task += tally->n_whole_tasks;
    if (threadIdx.x == 0) *plan.counts = {tally->n_whole_tasks + tally->n_spread_tasks, tally->n_spread_rows, 0};
}

/* By a whole block; the one thread that finds the task writes it. */
static __device__ __forceinline__ void find_task(const attention_plan &plan, const op_batch &batch, int index,
                                                 attention_task *task) {
    for (int s = threadIdx.x; s < batch.n_seqs; s += blockDim.x) {
        const seq_plan mine = plan.seqs[s];
        const op_seq seq = batch.seqs[s];
        int i = mine.first_task + mine.n_tasks - 1 - index;
        if (i < 0 || i >= mine.n_tasks) continue;

        int n_tiles = count_tiles(plan, seq), split = i / plan.n_kv_heads / n_tiles;
        int first_query = i / plan.n_kv_heads % n_tiles * plan.tile_queries;
        int end_query = min(first_query + plan.tile_queries, seq.n_rows * plan.group);
        int end_position = seq.position + DIV_UP(end_query, plan.group);
        int first_page = split_first_page(split), end_page = DIV_UP(end_position, OP_PAGE_TOKENS);
        if (mine.first_slot != OP_NONE) end_page = min(end_page, first_page + split_pages_at(first_page));
        *task = {seq.first_row, seq.position, seq.kv,       i % plan.n_kv_heads,     first_query,  end_query,
                 first_page,    end_page,     end_position, mine.first_slot + split, mine.n_splits};
    }
}
