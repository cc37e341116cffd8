/* A node covers positions [start, end), and references every page that those touch. A page that an edge begins in
 * also holds the path's earlier positions, so where two nodes touch one page index, the deeper node's page serves.
 *
 *   positions   0 ............ 32 ....... 45 ........ 64 ... 70
 *   parent      [ page 7      ][ page 9    )
 *   child                      ( page 3    [          ][ page 4 )   + snapshot at 70
 */
#include "kvcache/tree.h"

#include "common/buf.h"
#include "common/error.h"
#include "common/util.h"

#include <string.h>
#include <sys/queue.h>

typedef struct node node;
LIST_HEAD(node_list, node);

struct node {
    node *parent;
    struct node_list children;
    LIST_ENTRY(node) sibling, chain;
    kv_partition partition;
    uint32_t start, end;
    uint32_t *tokens;
    kv_page *pages;
    uint64_t *keys;     /* Of the blocks whose last token it covers. */
    kv_page *state;     /* The snapshot at `end`, or NULL. */
    uint64_t keep_till; /* The lowest is evicted first. */
    size_t heap_index;  /* 0 if it has nothing to evict. */
};

struct kv_tree {
    kv_pool *pool;
    uint32_t page_tokens, state_pages, key_shift;
    node root;
    struct node_list *buckets; /* Children by (parent, partition, first token). */
    size_t n_buckets;
    VEC(node *) heap; /* From index 1: the leaves, and the nodes with a snapshot. */
    uint64_t now;     /* Time, counted in pages cached and look-ups. */
    prefix_keys news;
    bool news_overflowed;
};

uint32_t kv_common_length(const uint32_t *a, const uint32_t *b, uint32_t n) {
    enum { RUN = 64 };
    uint32_t i = 0;
    while (i + RUN <= n && !memcmp(a + i, b + i, RUN * sizeof *a)) i += RUN;
    while (i < n && a[i] == b[i]) i++;
    return i;
}

static uint32_t first_page(const kv_tree *tree, const node *n) { return n->start / tree->page_tokens; }

static uint32_t page_count(const kv_tree *tree, const node *n) {
    return DIV_UP(n->end, tree->page_tokens) - first_page(tree, n);
}

/* ---- Keys ---- */

static uint32_t first_key(const kv_tree *tree, const node *n) {
    return (n->start + tree->key_shift) / PREFIX_KEY_TOKENS;
}

static uint32_t key_count(const kv_tree *tree, const node *n) {
    return (n->end + tree->key_shift) / PREFIX_KEY_TOKENS - first_key(tree, n);
}

static void announce(kv_tree *tree, const node *n, bool has_gone) {
    uint64_t most_keys = (uint64_t)kv_pool_counts(tree->pool)->n_pages * tree->page_tokens / PREFIX_KEY_TOKENS;
    tree->news_overflowed |= tree->news.n > 2 * most_keys;
    for (uint32_t i = 0; !tree->news_overflowed && i < key_count(tree, n); i++)
        vec_push(&tree->news, n->keys[i] - has_gone);
}

void kv_tree_list_keys(const kv_tree *tree, prefix_keys *keys) {
    keys->n = 0;
    for (size_t b = 0; b < tree->n_buckets; b++) {
        const node *n;
        LIST_FOREACH(n, &tree->buckets[b], chain)
            for (uint32_t i = 0; i < key_count(tree, n); i++) vec_push(keys, n->keys[i]);
    }
}

bool kv_tree_take_news(kv_tree *tree, prefix_keys *news) {
    bool is_whole = tree->news_overflowed;
    if (is_whole) kv_tree_list_keys(tree, &tree->news);
    prefix_keys spare = *news;
    *news = tree->news;
    tree->news = spare;
    tree->news.n = 0;
    tree->news_overflowed = false;
    return is_whole;
}

/* ---- The order of eviction ---- */

static bool evictable(const node *n) { return n->parent && (n->state || LIST_EMPTY(&n->children)); }

static void heap_put(kv_tree *tree, size_t i, node *n) {
    tree->heap.at[i] = n;
    n->heap_index = i;
}

/* Settles n into the heap, starting from the hole at i. */
static void heap_sift(kv_tree *tree, size_t i, node *n) {
    node **at = tree->heap.at;
    for (; i > 1 && at[i / 2]->keep_till > n->keep_till; i /= 2) heap_put(tree, i, at[i / 2]);
    for (size_t child; (child = 2 * i) < tree->heap.n; i = child) {
        if (child + 1 < tree->heap.n && at[child + 1]->keep_till < at[child]->keep_till) child++;
        if (at[child]->keep_till >= n->keep_till) break;
        heap_put(tree, i, at[child]);
    }
    heap_put(tree, i, n);
}

static void heap_remove(kv_tree *tree, node *n) {
    if (!n->heap_index) return;
    node *last = tree->heap.at[--tree->heap.n];
    if (last != n) heap_sift(tree, n->heap_index, last);
    n->heap_index = 0;
}

static void heap_update(kv_tree *tree, node *n) {
    heap_remove(tree, n);
    if (!evictable(n)) return;
    vec_push(&tree->heap, n);
    heap_sift(tree, tree->heap.n - 1, n);
}

/* Recency, plus a credit for the compute that a snapshot saves per byte: the share of its cost that is KV. The
 * snapshot of a long prefix outlives that of a short one by up to two turnovers of the pool. */
static void touch(kv_tree *tree, node *n) {
    uint64_t kv_pages = DIV_UP(n->end, tree->page_tokens), turnover = kv_pool_counts(tree->pool)->n_pages;
    n->keep_till = ++tree->now + (n->state ? 2 * turnover * kv_pages / (kv_pages + tree->state_pages) : 0);
    heap_update(tree, n);
}

/* ---- Nodes ---- */

static struct node_list *bucket(const kv_tree *tree, const node *parent, kv_partition partition, uint32_t token) {
    uint64_t key = (uintptr_t)parent ^ partition.words[0] ^ partition.words[2] << 20 ^ (uint64_t)token << 40;
    return &tree->buckets[rng_next(&key) % tree->n_buckets];
}

static node *find_child(const kv_tree *tree, const node *parent, kv_prefix prefix) {
    if (parent->end >= prefix.n_tokens) return NULL;
    uint32_t token = prefix.tokens[parent->end];
    node *n;
    LIST_FOREACH(n, bucket(tree, parent, prefix.partition, token), chain)
        if (n->parent == parent && n->tokens[0] == token &&
            !memcmp(&n->partition, &prefix.partition, sizeof prefix.partition))
            return n;
    return NULL;
}

static void attach(kv_tree *tree, node *n, node *parent) {
    n->parent = parent;
    LIST_INSERT_HEAD(&parent->children, n, sibling);
    LIST_INSERT_HEAD(bucket(tree, parent, n->partition, n->tokens[0]), n, chain);
    heap_update(tree, parent);
}

static void detach(node *n) {
    LIST_REMOVE(n, sibling);
    LIST_REMOVE(n, chain);
}

/* Gives n copies of its tokens, keys and page ids, and references to the pages. The arrays begin where n does. */
static void fill(kv_tree *tree, node *n, const uint32_t *tokens, const uint64_t *keys, const kv_page *pages) {
    n->keys = mem_copy(keys, key_count(tree, n) * sizeof *keys);
    n->tokens = mem_copy(tokens, (n->end - n->start) * sizeof *tokens);
    n->pages = mem_copy(pages, page_count(tree, n) * sizeof *pages);
    kv_pool_cache(tree->pool, page_count(tree, n), pages);
}

static void empty(kv_tree *tree, const node *n) {
    kv_pool_uncache(tree->pool, page_count(tree, n), n->pages);
    free(n->tokens);
    free(n->keys);
    free(n->pages);
}

static node *add_child(kv_tree *tree, node *parent, kv_partition partition, uint32_t end, const uint32_t *tokens,
                       const uint64_t *keys, const kv_page *pages) {
    node *n = mem_zalloc(1, sizeof *n);
    *n = (node){.partition = partition, .start = parent->end, .end = end};
    fill(tree, n, tokens, keys, pages);
    attach(tree, n, parent);
    return n;
}

/* Cuts n's edge at a position inside it, and returns the new node that ends there. */
static node *split(kv_tree *tree, node *n, uint32_t position) {
    node old = *n;
    detach(n);
    node *head = add_child(tree, old.parent, old.partition, position, old.tokens, old.keys, old.pages);
    n->start = position;
    fill(tree, n, old.tokens + (position - old.start), old.keys + key_count(tree, head),
         old.pages + (first_page(tree, n) - first_page(tree, &old)));
    attach(tree, n, head);
    empty(tree, &old);
    return head;
}

static void drop_snapshot(kv_tree *tree, node *n) {
    if (n->state) kv_pool_uncache(tree->pool, tree->state_pages, n->state);
    free(n->state);
    n->state = NULL;
    heap_update(tree, n);
}

static void drop_leaf(kv_tree *tree, node *n) {
    drop_snapshot(tree, n);
    heap_remove(tree, n);
    detach(n);
    heap_update(tree, n->parent);
    announce(tree, n, true);
    empty(tree, n);
    free(n);
}

static void drop_children(kv_tree *tree, node *top) {
    for (node *n = top; n != top || !LIST_EMPTY(&top->children);) {
        node *child = LIST_FIRST(&n->children), *parent = n->parent;
        if (!child) drop_leaf(tree, n); // NOLINT(clang-analyzer-unix.Malloc): LIST_REMOVE has unlinked what was freed
        n = child ? child : parent;
    }
}

/* The deepest node that shares a token with the prefix, or the root. *n_matched may end inside its edge. */
static node *descend(kv_tree *tree, kv_prefix prefix, uint32_t *n_matched) {
    node *n = &tree->root;
    *n_matched = 0;
    for (node *child; *n_matched == n->end && (child = find_child(tree, n, prefix)); n = child)
        *n_matched += kv_common_length(child->tokens, prefix.tokens + child->start,
                                       MIN(child->end, prefix.n_tokens) - child->start);
    return n;
}

/* ---- The tree ---- */

kv_tree *kv_tree_new(kv_pool *pool, uint32_t page_tokens, uint32_t state_pages, uint32_t key_shift) {
    kv_tree *tree = mem_zalloc(1, sizeof *tree);
    *tree = (kv_tree){.pool = pool, .page_tokens = page_tokens, .state_pages = state_pages, .key_shift = key_shift};
    tree->n_buckets = kv_pool_counts(pool)->n_pages;
    tree->buckets = mem_zalloc(tree->n_buckets, sizeof *tree->buckets);
    vec_push(&tree->heap, NULL);
    return tree;
}

void kv_tree_free(kv_tree *tree) {
    if (!tree) return;
    kv_tree_clear(tree);
    free(tree->buckets);
    free(tree->heap.at);
    free(tree->news.at);
    free(tree);
}

kv_match kv_tree_match(kv_tree *tree, kv_prefix prefix, kv_page *pages) {
    kv_match match;
    node *n = descend(tree, prefix, &match.n_matched);
    while (tree->state_pages && n->parent && (!n->state || n->end > match.n_matched)) n = n->parent;
    match.n_usable = MIN(n->end, match.n_matched);
    match.state = n->state;
    touch(tree, n);
    for (uint32_t missing = DIV_UP(match.n_usable, tree->page_tokens); n->parent; n = n->parent) {
        uint32_t first = first_page(tree, n);
        memcpy(pages + first, n->pages, (missing - first) * sizeof *pages);
        missing = first;
    }
    return match;
}

void kv_tree_insert(kv_tree *tree, kv_prefix prefix, const kv_page *pages, const kv_page *state) {
    uint32_t n_matched;
    node *n = descend(tree, prefix, &n_matched);
    if (n_matched == prefix.n_tokens && !state) return;
    if (n_matched < n->end) n = split(tree, n, n_matched);
    if (n_matched < prefix.n_tokens) {
        n = add_child(tree, n, prefix.partition, prefix.n_tokens, prefix.tokens + n_matched,
                      prefix.keys + (n_matched + tree->key_shift) / PREFIX_KEY_TOKENS,
                      pages + n_matched / tree->page_tokens);
        announce(tree, n, false);
        tree->now += page_count(tree, n);
    }
    if (state && !n->state) {
        CHECK(n->parent);
        n->state = mem_copy(state, tree->state_pages * sizeof *state);
        kv_pool_cache(tree->pool, tree->state_pages, state);
        tree->now += tree->state_pages;
    }
    touch(tree, n);
}

void kv_tree_evict(kv_tree *tree, uint32_t n_free) {
    while (kv_pool_counts(tree->pool)->n_free < n_free && tree->heap.n > 1) {
        node *n = tree->heap.at[1];
        if (LIST_EMPTY(&n->children)) // NOLINT(clang-analyzer-unix.Malloc): a dropped leaf has left the heap
            drop_leaf(tree, n);
        else
            drop_snapshot(tree, n);
    }
}

void kv_tree_forget(kv_tree *tree, kv_prefix prefix) {
    node *top = find_child(tree, &tree->root, prefix);
    if (!top) return;
    drop_children(tree, top);
    drop_leaf(tree, top);
}

void kv_tree_clear(kv_tree *tree) { drop_children(tree, &tree->root); }

void kv_tree_check(const kv_tree *tree, uint32_t *cache_refs) {
    size_t n_evictable = 0;
    for (size_t b = 0; b < tree->n_buckets; b++) {
        const node *n;
        LIST_FOREACH(n, &tree->buckets[b], chain) {
            CHECK(n->start == n->parent->end && n->start < n->end);
            CHECK(evictable(n) ? tree->heap.at[n->heap_index] == n : !n->heap_index);
            CHECK(n->heap_index < 2 || tree->heap.at[n->heap_index / 2]->keep_till <= n->keep_till);
            n_evictable += evictable(n);
            for (uint32_t i = 0; i < page_count(tree, n); i++) cache_refs[n->pages[i]]++;
            for (uint32_t i = 0; n->state && i < tree->state_pages; i++) cache_refs[n->state[i]]++;
        }
    }
    CHECK(n_evictable + 1 == tree->heap.n);
}
