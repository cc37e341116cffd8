#include "kernels/cuda/matrix.h"

#include "common/util.h"
#include "kernels/cuda/gemm.h"
#include "kernels/cuda/packed/matrix.h"
#include "kernels/cuda/rows.h"
#include "kernels/cuda/staging.h"

/* cuBLASLt has a matrix with no quantised part, and our own kernels have any other. */
typedef struct {
    cuda_gemm_shape shape;
    bool separate_glu; /* Gate and up go to the scratch, and another kernel joins them. */
    const cuda_gemm_plan *plan;
    void *w;
    packed_matrix packed;
} matrix;

/* ---- Scratch: partial sums, then a separate GLU's gate and up. Planning a product may use all of it. ---- */

static void *gate_up_scratch(const cuda_device *d) { return (char *)d->scratch + PACKED_SCRATCH_BYTES; }
static size_t scratch_for(cuda_gemm_shape product) { return PACKED_SCRATCH_BYTES + cuda_gemm_scratch_bytes(product); }

static cuda_gemm_shape product_of(const op_shape *shape, op_matrix_kind kind, int n, int k) {
    if (kind == OP_MATRIX_VOCAB) return (cuda_gemm_shape){n, k, OP_F32, MAX(shape->max_samples, 1)};
    return (cuda_gemm_shape){n, k, OP_BF16, shape->max_rows};
}

size_t cuda_matrix_scratch_bytes(const op_shape *shape) {
    const size_t fewest = PACKED_SCRATCH_BYTES + 2 * MIB;
    int widest = MAX(2 * shape->intermediate, MAX(op_attention_width(&shape->attention), op_gdn_width(&shape->gdn)));
    size_t layers = scratch_for(product_of(shape, OP_MATRIX_PLAIN, widest, shape->hidden));
    size_t head = scratch_for(product_of(shape, OP_MATRIX_VOCAB, op_aligned(shape->n_vocab), shape->hidden));
    return MAX(fewest, MAX(layers, head));
}

/* A matrix that the model's shape does not foretell takes its rows in slices that fit the scratch. */
static bool fit_to_scratch(const cuda_device *d, cuda_gemm_shape *product, errmsg *err) {
    while (scratch_for(*product) > d->scratch_bytes)
        if (!(product->max_rows /= 2))
            return err_set(err, "a %d by %d matrix is too large for this model's shape", product->n, product->k);
    return true;
}

bool cuda_matrix_prepare(cuda_device *d, errmsg *err) {
    d->packing = (packed_workspace){.n_sms = d->n_sms, .scratch = d->scratch};
    return (d->packing.arrivals = cuda_alloc((op_device *)d, PACKED_WARPS * sizeof(int), err)) &&
           packed_prepare_kernels(&d->packing, err) && (d->gemm = cuda_gemm_new(d, err)) &&
           (d->staging = cuda_staging_new(d, d->n_threads, err));
}

/* ---- Loading ---- */

static bool is_quantised(const op_matrix_desc *desc) {
    for (int i = 0; i < desc->n_parts; i++)
        if (desc->parts[i].layout.kind != LAYOUT_PLAIN) return true;
    return false;
}

static size_t bf16_bytes(const op_matrix_desc *desc) { return sizeof(uint16_t) * desc->n * desc->k; }

uint64_t cuda_matrix_bytes(op_device *dev, const op_matrix_desc *desc) {
    (void)dev;
    packed_matrix unused;
    return cuda_footprint(is_quantised(desc) ? packed_plan(&unused, desc) : bf16_bytes(desc));
}

static bool load_bf16(cuda_device *d, matrix *m, const op_matrix_desc *desc, errmsg *err) {
    if (!(m->w = cuda_alloc((op_device *)d, bf16_bytes(desc), err)) ||
        !(m->plan = cuda_gemm_plan_for(d->gemm, m->shape, m->w, err)))
        return false;
    cuda_staging_send(d->staging, m->w, desc);
    return true;
}

static bool load_packed(cuda_device *d, matrix *m, const op_matrix_desc *desc, errmsg *err) {
    if (!(m->w = cuda_alloc((op_device *)d, packed_plan(&m->packed, desc), err))) return false;
    packed_load(d, &m->packed, m->w, desc);
    return true;
}

op_matrix *cuda_matrix_new(op_device *dev, const op_matrix_desc *desc, errmsg *err) {
    cuda_device *d = cuda_of(dev);
    CHECK(d->staging && desc->n % OP_ALIGN == 0 && desc->k % OP_ALIGN == 0);
    matrix *m = cuda_keep(d, sizeof *m);
    m->shape = product_of(&d->shape, desc->kind, desc->n, desc->k);
    if (!fit_to_scratch(d, &m->shape, err) || !(is_quantised(desc) ? load_packed : load_bf16)(d, m, desc, err))
        return NULL;
    m->separate_glu = desc->kind == OP_MATRIX_GLU && !m->packed.segments[0].glu;
    if (!d->failed) return (op_matrix *)m;
    *err = d->failure;
    return NULL;
}

/* ---- Operations ---- */

void cuda_matmul(op_device *dev, void *y, const op_act *x, const op_matrix *w, int n_rows) {
    cuda_device *d = cuda_of(dev);
    const matrix *m = (const matrix *)w;
    int width = m->separate_glu || m->packed.segments[0].glu ? m->shape.n / 2 : m->shape.n;
    for (int first = 0; first < n_rows; first += m->shape.max_rows) {
        int n = MIN(n_rows - first, m->shape.max_rows);
        const uint16_t *rows = (const uint16_t *)x + (size_t)first * m->shape.k;
        char *result = (char *)y + op_type_bytes(m->shape.y_type) * first * width;
        void *product = m->separate_glu ? gate_up_scratch(d) : result;
        if (m->plan)
            cuda_gemm_run(d->gemm, m->plan, product, rows, m->w, n);
        else
            packed_matmul(d->stream, &d->packing, product, rows, &m->packed, n);
        if (m->separate_glu) cuda_glu(d->stream, result, product, width, n);
    }
    cuda_ok(d, cudaGetLastError(), "launching matmul");
}

void cuda_matrix_embed(cuda_device *d, float *y, const op_matrix *table, const uint32_t *tokens, int n_rows) {
    const matrix *m = (const matrix *)table;
    if (m->plan)
        cuda_embed(d->stream, y, m->w, m->shape.k, tokens, n_rows);
    else
        packed_embed(d->stream, y, &m->packed, tokens, n_rows);
}
