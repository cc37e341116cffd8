#include "kernels/cuda/gemm.h"

#include "common/mem.h"
#include "common/util.h"
#include "kernels/cuda/probe.h"

#include <cublasLt.h>
#include <stdlib.h>

enum {
    FIRST_RANGE_ROWS = 8, /* Each range of row counts ends at twice the last. */
    COMMON_ROWS = 64,     /* Every plan reaches at least this far. */
    ANCHOR_ROWS = 1024,   /* Kernels for many rows add in plain order, which the most other kernels share. */
    MAX_RANGES = 28,
    MAX_CANDIDATES = 16,
    PROBE_ALIGN = 256,
};

static const char PROBING[] = "testing a matrix product";

struct cuda_gemm_plan {
    cuda_gemm_plan *next;
    cuda_gemm_shape shape;
    cublasLtMatmulAlgo_t algorithms[MAX_RANGES];
};

struct cuda_gemm {
    cuda_device *device;
    cublasLtHandle_t library;
    cublasLtMatmulDesc_t operation;
    cublasLtMatmulPreference_t preference;
    void *workspace;
    cuda_gemm_plan *plans;
};

/* ---- The library ---- */

size_t cuda_gemm_version(void) { return cublasLtGetVersion(); }

static cublasStatus_t set_up(cuda_gemm *g) {
    const int32_t transpose = CUBLAS_OP_T;
    const uint64_t workspace_bytes = CUDA_GEMM_WORKSPACE_BYTES;
    const uint32_t no_split_k = CUBLASLT_REDUCTION_SCHEME_NONE, alignment = 16;
    const struct {
        cublasLtMatmulPreferenceAttributes_t name;
        const void *value;
        size_t n_bytes;
    } wishes[] = {
        {CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace_bytes, sizeof workspace_bytes},
        {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &no_split_k, sizeof no_split_k},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, &alignment, sizeof alignment},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, &alignment, sizeof alignment},
        {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, &alignment, sizeof alignment},
    };
    cublasStatus_t status = cublasLtCreate(&g->library);
    if (!status) status = cublasLtMatmulDescCreate(&g->operation, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    if (!status)
        status =
            cublasLtMatmulDescSetAttribute(g->operation, CUBLASLT_MATMUL_DESC_TRANSA, &transpose, sizeof transpose);
    if (!status) status = cublasLtMatmulPreferenceCreate(&g->preference);
    for (size_t i = 0; !status && i < COUNT_OF(wishes); i++)
        status =
            cublasLtMatmulPreferenceSetAttribute(g->preference, wishes[i].name, wishes[i].value, wishes[i].n_bytes);
    return status;
}

cuda_gemm *cuda_gemm_new(cuda_device *d, errmsg *err) {
    cuda_gemm *g = mem_zalloc(1, sizeof *g);
    g->device = d;
    cublasStatus_t status = set_up(g);
    if (status)
        err_set(err, "cannot start cuBLASLt: %s", cublasLtGetStatusString(status));
    else if ((g->workspace = cuda_alloc((op_device *)d, CUDA_GEMM_WORKSPACE_BYTES, err)))
        return g;
    cuda_gemm_free(g);
    return NULL;
}

void cuda_gemm_free(cuda_gemm *g) {
    if (!g) return;
    if (g->preference) cublasLtMatmulPreferenceDestroy(g->preference);
    if (g->operation) cublasLtMatmulDescDestroy(g->operation);
    if (g->library) cublasLtDestroy(g->library);
    free(g);
}

/* cuBLASLt is column-major, so it sees y^T [n, rows] = (W^T [k, n])^T x^T [k, rows]. */
typedef struct {
    cublasLtMatrixLayout_t w, x, y;
} layouts;

static cublasStatus_t layouts_make(layouts *l, const cuda_gemm_shape *s, int n_rows) {
    *l = (layouts){0};
    cudaDataType y_type = s->y_type == OP_F32 ? CUDA_R_32F : CUDA_R_16BF;
    cublasStatus_t status = cublasLtMatrixLayoutCreate(&l->w, CUDA_R_16BF, s->k, s->n, s->k);
    if (!status) status = cublasLtMatrixLayoutCreate(&l->x, CUDA_R_16BF, s->k, n_rows, s->k);
    if (!status) status = cublasLtMatrixLayoutCreate(&l->y, y_type, s->n, n_rows, s->n);
    return status;
}

static void layouts_free(const layouts *l) {
    if (l->w) cublasLtMatrixLayoutDestroy(l->w);
    if (l->x) cublasLtMatrixLayoutDestroy(l->x);
    if (l->y) cublasLtMatrixLayoutDestroy(l->y);
}

static cublasStatus_t multiply(cuda_gemm *g, const cuda_gemm_shape *s, const cublasLtMatmulAlgo_t *algorithm, void *y,
                               const void *x, const void *w, int n_rows) {
    const float one = 1, zero = 0;
    layouts l;
    cublasStatus_t status = layouts_make(&l, s, n_rows);
    if (!status)
        status = cublasLtMatmul(g->library, g->operation, &one, w, l.w, x, l.x, &zero, y, l.y, y, l.y, algorithm,
                                g->workspace, CUDA_GEMM_WORKSPACE_BYTES, g->device->stream);
    layouts_free(&l);
    return status;
}

static bool supports(cuda_gemm *g, const cuda_gemm_shape *s, const cublasLtMatmulAlgo_t *algorithm, int n_rows) {
    layouts l;
    cublasLtMatmulHeuristicResult_t needs;
    bool yes = !layouts_make(&l, s, n_rows) &&
               !cublasLtMatmulAlgoCheck(g->library, g->operation, l.w, l.x, l.y, l.y, algorithm, &needs) &&
               needs.workspaceSize <= CUDA_GEMM_WORKSPACE_BYTES;
    layouts_free(&l);
    return yes;
}

/* Returns how many the heuristic offers, the likely fastest first. */
static int find_candidates(cuda_gemm *g, const cuda_gemm_shape *s, int n_rows,
                           cublasLtMatmulHeuristicResult_t found[MAX_CANDIDATES]) {
    layouts l;
    int n = 0;
    cublasStatus_t status = layouts_make(&l, s, n_rows);
    if (!status)
        status = cublasLtMatmulAlgoGetHeuristic(g->library, g->operation, l.w, l.x, l.y, l.y, g->preference,
                                                MAX_CANDIDATES, found, &n);
    layouts_free(&l);
    return status ? 0 : n;
}

/* ---- Plans ---- */

static int range_of(int n_rows) {
    int range = 0;
    while (FIRST_RANGE_ROWS << range < n_rows) range++;
    return range;
}

static int planned_rows(const cuda_gemm_shape *s) { return MAX(s->max_rows, COMMON_ROWS); }
static size_t x_bytes(const cuda_gemm_shape *s, int n_rows) { return sizeof(uint16_t) * s->k * n_rows; }
static size_t y_bytes(const cuda_gemm_shape *s, int n_rows) { return op_type_bytes(s->y_type) * s->n * n_rows; }

size_t cuda_gemm_scratch_bytes(cuda_gemm_shape s) {
    return x_bytes(&s, planned_rows(&s)) + y_bytes(&s, planned_rows(&s) + CUDA_PROBE_ROWS) + (size_t)3 * PROBE_ALIGN;
}

/* The making of one plan. The pointers but w are into the device's scratch. */
typedef struct {
    cuda_gemm *gemm;
    cuda_gemm_plan *plan;
    const void *w;
    int *differs;
    char *x, *y, *expected;
} trial;

/* Runs one batch into poisoned memory, if the algorithm will. */
static bool queue_product(const trial *t, const cublasLtMatmulAlgo_t *algorithm, int n_rows) {
    cuda_device *d = t->gemm->device;
    const cuda_gemm_shape *s = &t->plan->shape;
    return supports(t->gemm, s, algorithm, n_rows) &&
           cuda_ok(d, cudaMemsetAsync(t->y, 0xff, y_bytes(s, n_rows), d->stream), PROBING) &&
           !multiply(t->gemm, s, algorithm, t->y, t->x, t->w, n_rows);
}

/* Also notes in t->differs any row that is not as expected. */
static bool queue_probe(const trial *t, const cublasLtMatmulAlgo_t *algorithm, int n_rows) {
    cuda_device *d = t->gemm->device;
    const cuda_gemm_shape *s = &t->plan->shape;
    if (!queue_product(t, algorithm, n_rows)) return false;
    cuda_probe_compare(d->stream, t->differs, t->y, y_bytes(s, n_rows), t->expected, y_bytes(s, CUDA_PROBE_ROWS));
    return cuda_ok(d, cudaGetLastError(), PROBING);
}

/* Runs the counts at both ends of [first, last], and ragged ones between. */
static bool gives_expected(const trial *t, const cublasLtMatmulAlgo_t *algorithm, int first, int last) {
    cuda_device *d = t->gemm->device;
    bool queued = cuda_ok(d, cudaMemsetAsync(t->differs, 0, sizeof *t->differs, d->stream), PROBING);
    int stride = last <= FIRST_RANGE_ROWS ? 1 : (last - first) / 3 | 1;
    for (int n_rows = first; queued && n_rows < last; n_rows += stride) queued = queue_probe(t, algorithm, n_rows);
    if (!queued || !queue_probe(t, algorithm, last)) return false;
    int differs = 1;
    cuda_download((op_device *)d, &differs, t->differs, sizeof differs);
    return cuda_ok(d, cudaStreamSynchronize(d->stream), PROBING) && !differs;
}

static bool verifies(const trial *t, const cublasLtMatmulAlgo_t *algorithm, int first, int last) {
    if (!gives_expected(t, algorithm, first, last)) return false;
    for (int n_rows = first; n_rows <= last; n_rows++)
        if (!supports(t->gemm, &t->plan->shape, algorithm, n_rows)) return false;
    return true;
}

static bool plan_range(const trial *t, int range, const cublasLtMatmulAlgo_t *anchor) {
    cuda_gemm_plan *plan = t->plan;
    int first = range ? (FIRST_RANGE_ROWS << range) / 2 + 1 : 1;
    int last = MIN(FIRST_RANGE_ROWS << range, planned_rows(&plan->shape));
    cublasLtMatmulHeuristicResult_t candidates[MAX_CANDIDATES + 2];
    int n = find_candidates(t->gemm, &plan->shape, last, candidates);
    if (range) candidates[n++].algo = plan->algorithms[range - 1];
    candidates[n++].algo = *anchor;
    for (int i = 0; i < n; i++) {
        if (!verifies(t, &candidates[i].algo, first, last)) continue;
        plan->algorithms[range] = candidates[i].algo;
        return true;
    }
    return false;
}

static bool plan_ranges(const trial *t, int first_range, int last_range, const cublasLtMatmulAlgo_t *anchor) {
    for (int range = first_range; range <= last_range; range++)
        if (!plan_range(t, range, anchor)) return false;
    return true;
}

/* The anchor is settled on the ranges that every worker has, so that max_rows has no say in the bits. */
static bool fill_plan(const trial *t) {
    const cuda_gemm_shape *s = &t->plan->shape;
    cublasLtMatmulHeuristicResult_t anchors[2 * MAX_CANDIDATES];
    int n = find_candidates(t->gemm, s, ANCHOR_ROWS, anchors), common = range_of(COMMON_ROWS);
    n += find_candidates(t->gemm, s, COMMON_ROWS, anchors + n);
    for (int i = 0; i < n; i++) {
        const cublasLtMatmulAlgo_t *anchor = &anchors[i].algo;
        if (!queue_product(t, anchor, COMMON_ROWS)) continue;
        cuda_copy((op_device *)t->gemm->device, t->expected, t->y, y_bytes(s, CUDA_PROBE_ROWS));
        if (plan_ranges(t, 0, common, anchor)) return plan_ranges(t, common + 1, range_of(planned_rows(s)), anchor);
    }
    return false;
}

static bool make_plan(cuda_gemm *g, cuda_gemm_plan *plan, void *w, errmsg *err) {
    cuda_device *d = g->device;
    const cuda_gemm_shape *s = &plan->shape;
    CHECK(cuda_gemm_scratch_bytes(*s) <= d->scratch_bytes);
    trial t = {.gemm = g, .plan = plan, .w = w, .differs = d->scratch, .x = (char *)d->scratch + PROBE_ALIGN};
    t.y = t.x + ROUND_UP(x_bytes(s, planned_rows(s)), PROBE_ALIGN);
    t.expected = t.y + ROUND_UP(y_bytes(s, planned_rows(s)), PROBE_ALIGN);
    cuda_probe_weights(d->stream, w, s->n, s->k);
    cuda_probe_inputs(d->stream, t.x, planned_rows(s), s->k);
    bool filled = cuda_ok(d, cudaGetLastError(), PROBING) && fill_plan(&t);
    if (!cuda_wait((op_device *)d, err)) return false;
    return filled || err_set(err,
                             "cuBLASLt %zu has no algorithms for a %d by %d matrix that give a row the same bits in "
                             "every batch of up to %d rows",
                             cuda_gemm_version(), s->n, s->k, planned_rows(s));
}

const cuda_gemm_plan *cuda_gemm_plan_for(cuda_gemm *g, cuda_gemm_shape shape, void *w, errmsg *err) {
    for (const cuda_gemm_plan *plan = g->plans; plan; plan = plan->next) {
        const cuda_gemm_shape *s = &plan->shape;
        if (s->n == shape.n && s->k == shape.k && s->y_type == shape.y_type && s->max_rows >= shape.max_rows)
            return plan;
    }
    cuda_gemm_plan *plan = cuda_keep(g->device, sizeof *plan);
    plan->shape = shape;
    if (!make_plan(g, plan, w, err)) return NULL;
    plan->next = g->plans;
    return g->plans = plan;
}

void cuda_gemm_run(cuda_gemm *g, const cuda_gemm_plan *plan, void *y, const void *x, const void *w, int n_rows) {
    CHECK(n_rows >= 1 && n_rows <= plan->shape.max_rows);
    cublasStatus_t status = multiply(g, &plan->shape, &plan->algorithms[range_of(n_rows)], y, x, w, n_rows);
    if (status) cuda_fail(g->device, "launching a matrix product", cublasLtGetStatusString(status));
}
