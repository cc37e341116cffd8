ballast_test(tokenizer SOURCES test_tokenizer.c LIBS text PkgConfig::jansson)
ballast_test(bpe SOURCES test_bpe.c LIBS text)

ballast_program(bench_tokenizer SOURCES ../bench/bench_tokenizer.c LIBS text)
set_target_properties(bench_tokenizer PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
