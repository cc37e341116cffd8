/* The residual add and RMS norm. sum_of_squares gives the order of addition. */
#include "kernels/cpu/isa/device.h"
#include "kernels/cpu/isa/vec.h"

enum { ROWS_PER_TASK = 16 };

typedef struct {
    const op_shape *shape;
    float *y, *residual;
    const float *delta, *weight;
    int n_rows;
} norm_job;

static void norm_rows(const void *context, int task, int thread) {
    (void)thread;
    const norm_job job = *(const norm_job *)context;
    int n = job.shape->hidden;
    for (int r = task * ROWS_PER_TASK; r < MIN((task + 1) * ROWS_PER_TASK, job.n_rows); r++) {
        size_t start = (size_t)r * n;
        for (size_t i = start; job.delta && i < start + n; i += LANES)
            vec_store(job.residual + i, vec_load(job.residual + i) + vec_load(job.delta + i));
        rms_norm(job.y + start, job.residual + start, job.weight, n, job.shape->eps);
    }
}

void cpu_add_norm(op_device *dev, op_act *y, float *residual, const op_act *delta, const float *weight, int n_rows) {
    norm_job job = {host_shape(dev), y, residual, delta, weight, n_rows};
    pool_run(((cpu_device *)dev)->pool, norm_rows, &job, DIV_UP(n_rows, ROWS_PER_TASK));
}
