/* Stand-ins for CUDA's F16 conversions, for finite values. */
#pragma once

#include "common/half.h"

struct __half {
    unsigned short bits;
};

inline __half __ushort_as_half(unsigned short bits) { return {bits}; }
inline unsigned short __half_as_ushort(__half x) { return x.bits; }
inline float __half2float(__half x) { return f16_to_f32(x.bits); }
inline __half __float2half_rn(float x) { return {f16_from_f32(x)}; }
