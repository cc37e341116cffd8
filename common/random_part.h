/* Quantised weights that are made up as they are read, for checks and timings. They use every code that the layout
 * allows and scales of both signs, and their root mean square is near 0.02. */
#pragma once

#include "common/layout.h"

op_part random_part(weight_layout layout, int n_rows, uint32_t seed); /* Of any width. */
