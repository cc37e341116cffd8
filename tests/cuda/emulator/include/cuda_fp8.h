/* A stand-in for CUDA's conversion to FP8. */
#pragma once

#include "common/half.h"

#include <cuda_runtime.h>

enum __nv_saturation_t { __NV_SATFINITE };
enum __nv_fp8_interpretation_t { __NV_E4M3 };

inline unsigned short __nv_cvt_float2_to_fp8x2(float2 x, __nv_saturation_t, __nv_fp8_interpretation_t) {
    return e4m3_from_f32(x.x) | e4m3_from_f32(x.y) << 8;
}
