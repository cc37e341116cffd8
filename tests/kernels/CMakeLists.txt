ballast_test(half SOURCES test_half.c)
ballast_test(check SOURCES test_check.c LIBS kernels_check)
ballast_test(cpu SOURCES test_cpu.c LIBS kernels_check kernels_cpu PkgConfig::xxhash)
# Unrolling 16-lane tiles over narrower registers would take the compiler a minute.
cpu_isa(test_cpu wide 16 -Og -DCPU_NO_UNROLLING -Wno-psabi)
ballast_test(cpu_layouts SOURCES test_cpu_layouts.c $<TARGET_OBJECTS:kernels_cpu_wide> LIBS kernels_check kernels_cpu)
ballast_test(cpu_math SOURCES test_cpu_math.c)
ballast_test(cpu_threads SOURCES test_cpu_threads.c LIBS kernels_cpu)
ballast_test(collectives SOURCES test_collectives.c LIBS kernels_check kernels_cpu)
