ballast_test(half SOURCES test_half.c)
ballast_test(check SOURCES test_check.c LIBS kernels_check)
ballast_test(cpu SOURCES test_cpu.c LIBS kernels_check kernels_cpu)
