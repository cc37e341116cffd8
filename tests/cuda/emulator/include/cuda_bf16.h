/* Stand-ins for CUDA's BF16 conversions. */
#pragma once

#include <cuda_runtime.h>

struct __nv_bfloat16 {
    unsigned short bits;
};

struct __nv_bfloat162_raw {
    unsigned short x, y;
};

inline __nv_bfloat16 __float2bfloat16_rn(float x) {
    unsigned bits = __float_as_uint(x);
    return {(unsigned short)(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

inline unsigned short __bfloat16_as_ushort(__nv_bfloat16 x) { return x.bits; }

inline __nv_bfloat162_raw __floats2bfloat162_rn(float low, float high) {
    return {__float2bfloat16_rn(low).bits, __float2bfloat16_rn(high).bits};
}
