/* The conformance check, at the shapes of real models and at awkward ones. */
#include "tests/test.h"

#include "common/util.h"
#include "kernels/check/check.h"

/* The emulator is slow, so it sees the models' head sizes with fewer heads, narrower layers and shorter sequences. */
#define SIZED(on_card, emulated) (EMULATED ? (emulated) : (on_card))

static void check(op_shape shape, int max_positions) {
    shape.eps = 1e-6f;
    shape.max_rows = 2048;
    shape.max_seqs = shape.max_samples = 64;
    errmsg err;
    op_check_config config = {.seed = 1, .max_positions = max_positions};
    if (!op_check(op_backend_cuda(), &(op_options){0}, &shape, &config, &err)) fail_msg("%s", err.text);
}

TEST(tiny_hybrid) {
    check((op_shape){.hidden = 128,
                     .intermediate = 272,
                     .n_vocab = 1003,
                     .attention = {.n_heads = 4, .n_kv_heads = 2, .head_dim = 32, .rope_dim = 8, .gated = true},
                     .gdn = {.k_heads = 2, .v_heads = 6, .k_dim = 32, .v_dim = 32}},
          0);
}

TEST(qwen_27b) {
    check((op_shape){.hidden = SIZED(5120, 1040),
                     .intermediate = SIZED(17408, 48),
                     .n_vocab = SIZED(248320, 200),
                     .attention = {SIZED(24, 6), SIZED(4, 1), .head_dim = 256, .rope_dim = 64, .gated = true},
                     .gdn = {SIZED(16, 1), SIZED(48, 3), .k_dim = 128, .v_dim = 128}},
          SIZED(0, 70));
}

TEST(smollm2) {
    check((op_shape){.hidden = SIZED(576, 48),
                     .intermediate = 1536,
                     .n_vocab = SIZED(49152, 9000),
                     .attention = {.n_heads = 9, .n_kv_heads = 3, .head_dim = 64, .rope_dim = 64}},
          SIZED(0, 70));
}

/* Past 8,192 a thread of add_norm holds two pieces of the row. */
TEST(widest_norm) {
    op_shape shape = {.hidden = 8192 + 48, .intermediate = 16, .n_vocab = 16, .eps = 1e-5f};
    shape.attention = (op_attention_shape){.n_heads = 1, .n_kv_heads = 1, .head_dim = 64, .rope_dim = 64};
    shape.max_rows = shape.max_seqs = shape.max_samples = 16;
    errmsg err;
    if (!op_check(op_backend_cuda(), &(op_options){0}, &shape, &(op_check_config){.only = "add_norm"}, &err))
        fail_msg("%s", err.text);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(tiny_hybrid), cmocka_unit_test(qwen_27b),
                                       cmocka_unit_test(smollm2), cmocka_unit_test(widest_norm)};
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
