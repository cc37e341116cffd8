ballast_test(jinja SOURCES test_jinja.c LIBS jinja)
ballast_test(chat SOURCES test_chat.c LIBS chat)
ballast_test(chat_parity SOURCES test_chat_parity.c LIBS chat PkgConfig::crypto)

ballast_program(bench_chat SOURCES ../bench/bench_chat.c LIBS chat)
set_target_properties(bench_chat PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
