/* Lays a matrix out in tiles, and loads it. */
#pragma once

#include "kernels/cuda/device.h"
#include "kernels/cuda/packed/kernels.h"

/* Fills all of w but its pointers, and returns the bytes that it needs. It reads no part's data. A GLU matrix whose
 * parts differ in layout is planned as a plain one: w->width tells. */
size_t packed_plan(packed_matrix *w, const op_matrix_desc *desc);

/* Fills that many bytes, and waits: a product reads its weights without waiting for the kernel before it. */
void packed_load(cuda_device *d, packed_matrix *w, void *memory, const op_matrix_desc *desc);
