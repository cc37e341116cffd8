#include "common/prefix_keys.h"

#include <xxhash.h>

void prefix_keys_extend(prefix_keys *keys, const void *partition, const uint32_t *tokens, size_t n_tokens) {
    while (keys->n < n_tokens / PREFIX_KEY_TOKENS) {
        uint64_t before = keys->n ? keys->at[keys->n - 1] : XXH3_64bits(partition, PREFIX_PARTITION_BYTES);
        const uint32_t *block = tokens + keys->n * PREFIX_KEY_TOKENS;
        uint64_t key = XXH3_64bits_withSeed(block, PREFIX_KEY_TOKENS * sizeof *block, before);
        vec_push(keys, key | 1);
    }
}
