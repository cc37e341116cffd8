/* One walk over the model's tensors, run twice: first to check and count them, then to load them. */
#include "worker/weights.h"

#include "common/buf.h"
#include "common/half.h"
#include "common/log.h"
#include "common/util.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* A random matrix's rows are overlapping windows of one array, this many elements apart. */
enum { DUMMY_STEP = 8, PROGRESS_SECONDS = 5 };

typedef struct {
    const device *dev;
    const model_config *config;
    const safetensors *files;
    bool loading, mtp;
    weights *w;
    const char *root; /* Of the text model's tensor names. */
    char scope[96];   /* What precedes the names being read. */
    bool *used;       /* For each tensor of the files. */
    VEC(uint16_t) random;
    op_attention_layer rope; /* What every attention layer starts from. */
    uint64_t n_bytes;
    errmsg *err;
    bool failed; /* Sticks, so that the walk reads straight through. */
} loader;

typedef struct {
    const char *name;
    int n_rows;
} named_rows;

static bool has_shape(const tensor *t, int64_t n_rows, int64_t n_columns) {
    int64_t rest = 1;
    for (int i = 1; i < t->n_dims; i++) rest *= t->shape[i];
    return t->n_dims && t->shape[0] == n_rows && rest == n_columns;
}

static const tensor *find(loader *l, const char *suffix, int n_rows, int n_columns) {
    char name[192];
    size_t n;
    snprintf(name, sizeof name, "%s%s", l->scope, suffix);
    const tensor *t = safetensors_find(l->files, name);
    if (!t)
        err_set(l->err, "the checkpoint has no tensor %s", name);
    else if (t->type > TENSOR_BF16)
        err_set(l->err, "tensor %s is %s; only BF16, F16 and F32 are supported", name, t->type_name);
    else if (!has_shape(t, n_rows, n_columns))
        err_set(l->err, "tensor %s does not have the shape [%d, %d] that config.json calls for", name, n_rows,
                n_columns);
    else {
        l->used[t - safetensors_list(l->files, &n)] = true;
        return t;
    }
    l->failed = true;
    return NULL;
}

static op_type type_of(const tensor *t) {
    return t->type == TENSOR_F32 ? OP_F32 : t->type == TENSOR_F16 ? OP_F16 : OP_BF16;
}

static op_part part_of(const tensor *t, int n_rows, int k) {
    return op_plain_part(type_of(t), n_rows, t->data, (size_t)k * op_type_bytes(type_of(t)));
}

static void done_with(loader *l, const tensor *t) {
    if (!t) return;
    tensor_digest_add(&l->w->digest, t);
    tensor_release(t);
}

static void fill_random(loader *l, size_t n) {
    for (uint64_t seed = l->random.n; l->random.n < n;) vec_push(&l->random, bf16_from_f32(0.03f * rng_signed(&seed)));
}

/* Stacks the named tensors, which end at a NULL name. */
static const op_matrix *matrix(loader *l, op_matrix_kind kind, int k, const named_rows *names) {
    op_matrix_desc desc = {.kind = kind, .k = k};
    const tensor *tensors[COUNT_OF(desc.parts)] = {0};
    for (; names[desc.n_parts].name; desc.n_parts++) desc.n += names[desc.n_parts].n_rows;
    if (!l->files && l->loading) fill_random(l, (size_t)desc.n * DUMMY_STEP + k);
    for (int i = 0; i < desc.n_parts && !l->failed; i++) {
        if (!l->files)
            desc.parts[i] = op_plain_part(OP_BF16, names[i].n_rows, l->random.at, DUMMY_STEP * sizeof(uint16_t));
        else if ((tensors[i] = find(l, names[i].name, names[i].n_rows, k)))
            desc.parts[i] = part_of(tensors[i], names[i].n_rows, k);
    }
    if (l->failed) return NULL;
    desc.n = op_aligned(desc.n);
    l->n_bytes += l->dev->ops->matrix_bytes(l->dev->handle, &desc);
    if (!l->loading) return NULL;

    const op_matrix *m = l->dev->ops->matrix_new(l->dev->handle, &desc, l->err);
    l->failed = !m;
    for (int i = 0; i < desc.n_parts; i++) done_with(l, tensors[i]);
    return m;
}

#define MATRIX(l, kind, k, ...) matrix(l, kind, k, (const named_rows[]){__VA_ARGS__, {0}})

/* Takes the values. */
static const float *upload(loader *l, float *values, int n) {
    const op_backend *ops = l->dev->ops;
    size_t n_bytes = (size_t)n * sizeof *values;
    float *to = NULL;
    l->n_bytes += ROUND_UP(n_bytes, 4 * KIB);
    if (l->loading && !l->failed) {
        if ((to = ops->alloc(l->dev->handle, n_bytes, l->err))) ops->upload(l->dev->handle, to, values, n_bytes);
        l->failed = !to || !ops->wait(l->dev->handle, l->err);
    }
    free(values);
    return to;
}

/* A small tensor [n_rows, n_columns] as FP32 on the host, transposed. With no files, every value is `dummy`. */
static float *read_values(loader *l, const char *name, int n_rows, int n_columns, float dummy) {
    float *values = mem_zalloc((size_t)n_rows * n_columns, sizeof *values);
    const tensor *t = l->files && !l->failed ? find(l, name, n_rows, n_columns) : NULL;
    if (!l->loading) return values;
    for (int r = 0; r < n_rows; r++)
        for (int c = 0; c < n_columns; c++)
            values[c * n_rows + r] = t ? op_load(type_of(t), t->data, (size_t)r * n_columns + c) : dummy;
    done_with(l, t);
    return values;
}

static const float *vector(loader *l, const char *name, int n_rows, int n_columns, float dummy) {
    return upload(l, read_values(l, name, n_rows, n_columns, dummy), n_rows * n_columns);
}

static const float *norm(loader *l, const char *name, int n) {
    bool centred = l->config->zero_centred_norms;
    float *values = read_values(l, name, n, 1, centred ? 0 : 1);
    for (int i = 0; centred && i < n; i++) values[i] += 1;
    return upload(l, values, n);
}

static void load_attention(loader *l, layer_weights *layer) {
    const attention_config *a = &l->config->attention;
    int hidden = l->config->hidden, q = a->n_heads * a->head_dim, kv = a->n_kv_heads * a->head_dim;
    layer->mixer_in = MATRIX(l, OP_MATRIX_PLAIN, hidden, {"self_attn.q_proj.weight", a->gated ? 2 * q : q},
                             {"self_attn.k_proj.weight", kv}, {"self_attn.v_proj.weight", kv});
    layer->mixer_out = MATRIX(l, OP_MATRIX_PLAIN, q, {"self_attn.o_proj.weight", hidden});
    if (!a->qk_norm) return;
    layer->attention.q_norm = norm(l, "self_attn.q_norm.weight", a->head_dim);
    layer->attention.k_norm = norm(l, "self_attn.k_norm.weight", a->head_dim);
}

static void load_gdn(loader *l, layer_weights *layer) {
    const gdn_config *g = &l->config->gdn;
    int hidden = l->config->hidden, v = g->v_heads * g->v_dim, channels = 2 * g->k_heads * g->k_dim + v;
    layer->mixer_in = MATRIX(l, OP_MATRIX_PLAIN, hidden, {"linear_attn.in_proj_qkv.weight", channels},
                             {"linear_attn.in_proj_z.weight", v}, {"linear_attn.in_proj_b.weight", g->v_heads},
                             {"linear_attn.in_proj_a.weight", g->v_heads});
    layer->mixer_out = MATRIX(l, OP_MATRIX_PLAIN, v, {"linear_attn.out_proj.weight", hidden});
    layer->gdn.conv = vector(l, "linear_attn.conv1d.weight", channels, OP_CONV_TAPS, 0.4f);
    layer->gdn.dt_bias = vector(l, "linear_attn.dt_bias", g->v_heads, 1, -2);
    layer->gdn.norm = vector(l, "linear_attn.norm.weight", g->v_dim, 1, 1);
    float *decay = read_values(l, "linear_attn.A_log", g->v_heads, 1, 0);
    for (int i = 0; i < g->v_heads; i++) decay[i] = -(float)exp((double)decay[i]);
    layer->gdn.decay = upload(l, decay, g->v_heads);
}

static void load_layer(loader *l, layer_weights *layer) {
    int hidden = l->config->hidden, intermediate = l->config->intermediate;
    layer->mixer_norm = norm(l, "input_layernorm.weight", hidden);
    (layer->kind == LAYER_GDN ? load_gdn : load_attention)(l, layer);
    layer->mlp_norm = norm(l, "post_attention_layernorm.weight", hidden);
    layer->gate_up =
        MATRIX(l, OP_MATRIX_GLU, hidden, {"mlp.gate_proj.weight", intermediate}, {"mlp.up_proj.weight", intermediate});
    layer->down = MATRIX(l, OP_MATRIX_PLAIN, intermediate, {"mlp.down_proj.weight", hidden});
}

static void load_layers(loader *l) {
    const model_config *c = l->config;
    l->rope.inv_freq = upload(l, mem_copy(c->rope.inv_freq, sizeof c->rope.inv_freq), c->attention.rope_dim / 2);
    l->rope.rope_boost = c->rope.attention_factor - 1;

    int n_attention = 0, n_gdn = 0;
    uint64_t reported_ns = clock_ns();
    for (int i = 0; i < c->n_layers && !l->failed; i++) {
        layer_weights *layer = &l->w->layers[l->w->n_layers++];
        layer->kind = c->layers[i];
        layer->attention = l->rope;
        if (layer->kind == LAYER_GDN)
            layer->gdn.index = n_gdn++;
        else
            layer->attention.index = n_attention++;
        snprintf(l->scope, sizeof l->scope, "%slayers.%d.", l->root, i);
        load_layer(l, layer);
        if (clock_ns() - reported_ns < PROGRESS_SECONDS * SECOND_NS) continue;
        log_info("loaded %d of %d layers", i + 1, c->n_layers);
        reported_ns = clock_ns();
    }
}

static void load_mtp(loader *l) {
    const model_config *c = l->config;
    int kv = c->attention.n_kv_heads * c->attention.head_dim;
    mtp_weights *m = &l->w->mtp;
    tensor_digest digest = l->w->digest;
    snprintf(l->scope, sizeof l->scope, "mtp.");
    m->token_norm = norm(l, "pre_fc_norm_embedding.weight", c->hidden);
    m->hidden_norm = norm(l, "pre_fc_norm_hidden.weight", c->hidden);
    m->final_norm = norm(l, "norm.weight", c->hidden);
    m->stem = MATRIX(l, OP_MATRIX_PLAIN, 2 * c->hidden, {"fc.weight", c->hidden});
    snprintf(l->scope, sizeof l->scope, "mtp.layers.0.");
    m->layer.kind = LAYER_ATTENTION;
    m->layer.attention = l->rope;
    m->layer.attention.index = c->n_attention_layers;
    load_layer(l, &m->layer);
    m->kv = MATRIX(l, OP_MATRIX_PLAIN, c->hidden, {"self_attn.k_proj.weight", kv}, {"self_attn.v_proj.weight", kv});
    m->head = l->w->head;
    l->w->has_mtp = true;
    l->w->digest = digest;
}

bool weights_have_mtp(const model_config *config, const safetensors *files) {
    return files ? safetensors_find(files, "mtp.fc.weight") != NULL : config->n_gdn_layers > 0;
}

static bool may_go_unread(const loader *l, const char *name) {
    return strstr(name, "visual.") || !strncmp(name, "mtp.", 4) || strstr(name, "rotary_emb.inv_freq") ||
           (l->config->tied_embeddings && !strcmp(name, "lm_head.weight"));
}

static bool walk(loader *l) {
    const model_config *c = l->config;
    size_t n_tensors = 0;
    const tensor *tensors = l->files ? safetensors_list(l->files, &n_tensors) : NULL;
    bool nested = l->files && safetensors_find(l->files, "model.language_model.embed_tokens.weight");
    l->root = nested ? "model.language_model." : "model.";
    l->used = mem_zalloc(n_tensors, sizeof *l->used);

    snprintf(l->scope, sizeof l->scope, "%s", l->root);
    l->w->head = l->w->embedding = MATRIX(l, OP_MATRIX_VOCAB, c->hidden, {"embed_tokens.weight", c->n_vocab});
    l->w->final_norm = norm(l, "norm.weight", c->hidden);
    load_layers(l);
    l->scope[0] = '\0';
    if (!c->tied_embeddings) l->w->head = MATRIX(l, OP_MATRIX_VOCAB, c->hidden, {"lm_head.weight", c->n_vocab});
    if (l->mtp) load_mtp(l);

    for (size_t i = 0; i < n_tensors && !l->failed; i++)
        if (!l->used[i] && !may_go_unread(l, tensors[i].name))
            l->failed = !err_set(l->err, "tensor %s has no place in a %s model", tensors[i].name, c->architecture);
    free(l->used);
    free(l->random.at);
    return !l->failed;
}

bool weights_measure(const device *dev, const model_config *config, const safetensors *files, bool mtp,
                     uint64_t *n_bytes, errmsg *err) {
    weights unused = {0};
    loader l = {.dev = dev, .config = config, .files = files, .mtp = mtp, .w = &unused, .err = err};
    bool ok = walk(&l);
    *n_bytes = l.n_bytes;
    return ok;
}

bool weights_load(weights *w, const device *dev, const model_config *config, const safetensors *files, bool mtp,
                  errmsg *err) {
    *w = (weights){0};
    return walk(
        &(loader){.dev = dev, .config = config, .files = files, .mtp = mtp, .loading = true, .w = w, .err = err});
}
