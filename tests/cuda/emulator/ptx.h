/* Stand-ins for kernels/cuda/ptx.cuh, which states what each does.
 *
 * They are as unkind as the card may be. An asynchronous copy poisons its target at once and lands only at its wait,
 * and an ldmatrix that would meet a bank conflict is an error. */
#pragma once

#include <cuda_runtime.h>

void ptx_mma(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1, emu::site where = {});
uint4 ptx_ldmatrix(const uint4 *row, emu::site where = {});
uint4 ptx_ldmatrix_trans(const uint4 *row, emu::site where = {});

void ptx_cp_async(void *to, const void *from, bool read = true);
void ptx_cp_async_commit();

namespace emu {
void land_copies(size_t n_pending_groups);
}

template <int Pending> inline void ptx_cp_async_wait() { emu::land_copies(Pending); }

uint64_t ptx_clock_ns();

inline float ptx_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
