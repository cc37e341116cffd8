#include "kernels/cpu/cpu.h"

extern const op_backend cpu_backend_portable, cpu_backend_avx2, cpu_backend_avx512;

const op_backend *cpu_backend_for(cpu_isa isa) {
#ifdef __x86_64__
#define HAS(feature) __builtin_cpu_supports(feature)
    /* Every processor with these two also has F16C, for which older compilers have no test. */
    if (isa == CPU_AVX2 && HAS("avx2") && HAS("fma")) return &cpu_backend_avx2;
    if (isa == CPU_AVX512 && HAS("avx512f") && HAS("avx512dq") && HAS("avx512bw") && HAS("avx512vl") &&
        HAS("avx512vnni"))
        return &cpu_backend_avx512;
#endif
    return isa == CPU_PORTABLE ? &cpu_backend_portable : NULL;
}

const op_backend *op_backend_cpu(void) {
    cpu_isa isa = CPU_N_ISAS - 1;
    while (!cpu_backend_for(isa)) isa--;
    return cpu_backend_for(isa);
}
