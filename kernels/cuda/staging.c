#include "kernels/cuda/staging.h"

#include "common/half.h"
#include "common/mem.h"
#include "common/util.h"
#include "kernels/host.h"

#include <pthread.h>
#include <stdlib.h>

#define BUFFER_VALUES (8 * MIB)
#define VALUES_PER_THREAD MIB /* Less is not worth starting a thread for. */

enum { MAX_THREADS = BUFFER_VALUES / VALUES_PER_THREAD };

struct cuda_staging {
    cuda_device *device;
    int n_threads, turn;
    uint16_t *buffers[2];
    cudaEvent_t sent[2];
};

/* Values [first, end) of a matrix, counted along its rows. */
typedef struct {
    const op_matrix_desc *desc;
    uint16_t *to;
    size_t first, end;
} span;

cuda_staging *cuda_staging_new(cuda_device *d, int n_threads, errmsg *err) {
    cuda_staging *s = mem_zalloc(1, sizeof *s);
    s->device = d;
    s->n_threads = n_threads ? n_threads : MAX_THREADS;
    for (int i = 0; i < 2; i++) {
        cuda_ok(d, cudaEventCreateWithFlags(&s->sent[i], cudaEventDisableTiming), "making an event");
        s->buffers[i] = cuda_alloc_host((op_device *)d, BUFFER_VALUES * sizeof(uint16_t), err);
    }
    if (s->buffers[0] && s->buffers[1] && cuda_wait((op_device *)d, err)) return s;
    cuda_staging_free(s);
    return NULL;
}

void cuda_staging_free(cuda_staging *s) {
    for (int i = 0; s && i < 2; i++)
        if (s->sent[i]) cudaEventDestroy(s->sent[i]);
    free(s);
}

static void *convert_span(void *argument) {
    const span *s = argument;
    size_t k = s->desc->k;
    for (size_t at = s->first, n; at < s->end; at += n) {
        size_t column = at % k;
        n = MIN(k - column, s->end - at);
        uint16_t *to = s->to + (at - s->first);
        op_type type;
        const char *row = host_matrix_row(s->desc, (int)(at / k), &type);
        if (!row)
            memset(to, 0, n * sizeof *to);
        else if (type == OP_BF16)
            memcpy(to, row + column * sizeof *to, n * sizeof *to);
        else
            for (size_t i = 0; i < n; i++) to[i] = bf16_from_f32(op_load(type, row, column + i));
    }
    return NULL;
}

/* One thread reads a mapped file several times slower than the bus carries it. */
static void convert(span all, int max_threads) {
    size_t n_values = all.end - all.first;
    int n = (int)MIN((size_t)max_threads, DIV_UP(n_values, VALUES_PER_THREAD));
    span shares[MAX_THREADS];
    pthread_t threads[MAX_THREADS];
    int n_started = 0;
    for (int i = 0; i < n; i++) {
        size_t from = n_values * i / n;
        shares[i] = (span){all.desc, all.to + from, all.first + from, all.first + n_values * (i + 1) / n};
        if (i < n - 1 && pthread_create(&threads[n_started], NULL, convert_span, &shares[i]) == 0)
            n_started++;
        else
            convert_span(&shares[i]);
    }
    while (n_started) pthread_join(threads[--n_started], NULL);
}

void cuda_staging_send(cuda_staging *s, void *to, const op_matrix_desc *desc) {
    cuda_device *d = s->device;
    size_t n_values = (size_t)desc->n * desc->k;
    for (size_t first = 0; first < n_values; first += BUFFER_VALUES, s->turn ^= 1) {
        if (!cuda_ok(d, cudaEventSynchronize(s->sent[s->turn]), "sending weights")) return;
        span part = {desc, s->buffers[s->turn], first, MIN(n_values, first + BUFFER_VALUES)};
        convert(part, s->n_threads);
        cuda_upload((op_device *)d, (uint16_t *)to + first, part.to, (part.end - first) * sizeof *part.to);
        cuda_ok(d, cudaEventRecord(s->sent[s->turn], d->stream), "sending weights");
    }
}
