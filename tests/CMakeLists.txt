enable_language(CXX) # For the CUDA emulator, which tests in several folders link.
pkg_check_modules(cmocka REQUIRED QUIET IMPORTED_TARGET cmocka)

# ballast_test(NAME SOURCES a.c [LIBS ...] [LABELS ...] [ARGS ...]): one cmocka program, one CTest entry.
function(ballast_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBS;LABELS;ARGS" ${ARGN})
  add_executable(test_${name} ${ARG_SOURCES})
  target_link_libraries(test_${name} PRIVATE ${ARG_LIBS} common PkgConfig::cmocka)
  target_compile_definitions(test_${name} PRIVATE
    FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures" SHARED_DATA="${PROJECT_SOURCE_DIR}/../shared/data")
  set_target_properties(test_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
  add_test(NAME ${name} COMMAND test_${name} ${ARG_ARGS})
  set_tests_properties(${name} PROPERTIES LABELS "${ARG_LABELS}" TIMEOUT 600)
endfunction()

foreach(part common text chat checkpoint hub kernels cuda scheduler worker http router bench)
  add_subdirectory(${part})
endforeach()
