/* Activations rounded to 8 bits, for integer weights.
 *
 * x = row scale * multiplier * q. The elements that feed one sum of one chain (dot.h) share a whole-number
 * multiplier, which costs nothing: widening the sum multiplies it anyway. It is chosen so that no weights can
 * overflow the sum. The larger the codes, the shorter the chain, and the more multipliers there are to make up for
 * the smaller q. The error is that of the usual one scale for 32 elements with VNNI, and about as much or less without.
 *
 * A row is its scale, then a record for each of the weights' groups:
 *
 *     q of each column | multipliers of each chain, 4 bytes | the sum of multiplier * q, as a float
 *
 * Where the coding has halves, the weights' sub-scales do the widening, so the group has just one multiplier. Its
 * sums start from values that cancel the codes' zero, which halves their range:
 *
 *     q of each column | -zero * the sum of q, for each half | the multiplier, as a float */
#pragma once

#include "kernels/cpu/isa/strip.h"

enum { ROUNDED_HEADER = sizeof(float), SHORT_CHAIN = 2 };

INLINE int chain_steps(coding c) { return DOT_SUMS == 2 && c.largest_code > 63 ? SHORT_CHAIN : c.group_steps; }
INLINE int group_chains(coding c) { return c.group_steps / chain_steps(c); }

INLINE size_t record_integers(coding c) { return (size_t)c.group_steps * STEP; }
INLINE size_t record_float(coding c) { return record_integers(c) + group_chains(c) * sizeof(uint32_t); }
INLINE size_t record_bytes(coding c) { return record_float(c) + sizeof(float); }
INLINE size_t rounded_row_bytes(coding c, int k) {
    return ROUNDED_HEADER + k / (c.group_steps * STEP) * record_bytes(c);
}
