#include "worker/replica/checked_cpu.h"

#include "common/log.h"
#include "kernels/check/check.h"

/* The back end is chosen before the model is known, so these are the smallest shapes that reach each kind of kernel:
 * enough rows to share decoded weights, a whole block of every layout, and more positions than a page holds. */
static const op_capacity shapes = {
    .max_batched_tokens = 31,
    .max_seqs = 4,
    .max_samples = 7,
    .max_hidden = LAYOUT_SUPER_GROUP,
    .attention = {{.n_heads = 2, .n_kv_heads = 1, .head_dim = 32, .rope_dim = 16, .gated = true}},
    .gdn = {{.k_heads = 1, .v_heads = 2, .k_dim = 32, .v_dim = 32}},
    .experts = {{.n_experts = 3, .n_chosen = 2, .hidden = 48, .width = 32}},
    .encoder_head_dim = 24,
    .n_vocab = 301,
};
static const op_check_config quick = {.quick = true, .layouts = LAYOUT_ALL, .max_positions = OP_PAGE_TOKENS + 5};

static bool passes(const op_backend *backend, errmsg *err) {
    const op_options options = {.n_threads = 1};
    op_capacity rounding = shapes;
    rounding.round_activations = rounding.round_encoder_attention = true;
    const op_check_config rounded = {.quick = true, .only = "matmul", .layouts = 1u << LAYOUT_FP8};
    return op_check(backend, &options, &shapes, &quick, err) && op_check(backend, &options, &rounding, &rounded, err) &&
           op_check(backend, &options, &rounding, &(op_check_config){.quick = true, .only = "encoder"}, err);
}

const op_backend *checked_cpu_backend(const op_backend *(*backend_for)(cpu_isa), errmsg *err) {
    for (int isa = CPU_N_ISAS - 1; isa >= CPU_PORTABLE; isa--) {
        const op_backend *backend = backend_for(isa);
        if (!backend) continue;
        if (passes(backend, err)) return backend;
        if (isa != CPU_PORTABLE)
            log_warn("the CPU failed its self-check (%s); trying again without %s, which is slower", err->text,
                     cpu_isa_names[isa]);
    }
    err_prefix(err, "the CPU failed its self-check");
    return NULL;
}
