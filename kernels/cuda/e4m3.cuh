/* FP8's e4m3, to and from wider types. */
#pragma once

#include "kernels/cuda/ptx.cuh"

#include <cuda_fp8.h>

constexpr uint32_t E4M3_UNIT = 0x7b807b80u; /* 2^120 as BF16, twice. */

static __device__ __forceinline__ uint32_t e4m3_pack(float low, float high) {
    return __nv_cvt_float2_to_fp8x2(make_float2(low, high), __NV_SATFINITE, __NV_E4M3);
}

/* Moved into place, the bits of a word's odd bytes are BF16 values of 2^-120 times theirs, subnormals too. */
static __device__ __forceinline__ uint32_t widen_odd_bytes(uint32_t codes, uint32_t scale = E4M3_UNIT) {
    constexpr uint32_t SIGNS = 0x80008000u; /* Also -0, which adds nothing. */
    return ptx_bf16_fma(ptx_and_or(codes, SIGNS, codes >> 4 & 0x07f007f0u), scale, SIGNS);
}
