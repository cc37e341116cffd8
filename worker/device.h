/* An open device, with the back end that drives it. */
#pragma once

#include "kernels/ops.h"

typedef struct {
    const op_backend *ops;
    op_device *handle;
    op_options options;
    op_info info;
} device;

bool device_open_backend(device *dev, const op_backend *ops, int n_threads, errmsg *err);
/* kind is DEVICE_AUTO, DEVICE_CPU or DEVICE_CUDA. DEVICE_AUTO takes the CPU, and says why, if the machine has no GPU;
 * it fails if there are GPUs and the one asked for is not among them. */
bool device_open(device *dev, int kind, int gpu, int n_threads, errmsg *err);
void device_close(device *dev); /* Releases all that was allocated on it. Accepts a zeroed one. */
