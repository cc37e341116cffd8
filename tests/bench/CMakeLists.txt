# ballast_bench(NAME LIBS...): bench_NAME.c as a program beside the tests. CTest does not run it.
function(ballast_bench name)
  ballast_program(bench_${name} SOURCES bench_${name}.c LIBS ${ARGN})
  set_target_properties(bench_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
endfunction()

ballast_bench(attention kernels_cpu)
ballast_bench(chat chat)
ballast_bench(cpu kernels_cpu)
ballast_bench(step harness)
ballast_bench(tokenizer text)
if(TARGET ballast-cuda)
  ballast_bench(card ballast-cuda common)
endif()
