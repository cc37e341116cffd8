ballast_test(half SOURCES test_half.c)
ballast_test(check SOURCES test_check.c LIBS kernels_check)
