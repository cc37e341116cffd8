/* The CPU back end, once for each instruction set. op_backend_cpu chooses among them; tests name one. */
#pragma once

#include "kernels/ops.h"

typedef enum { CPU_PORTABLE, CPU_AVX2, CPU_AVX512, CPU_N_ISAS } cpu_isa;

/* NULL if this processor lacks the instructions. */
const op_backend *cpu_backend_for(cpu_isa isa);
