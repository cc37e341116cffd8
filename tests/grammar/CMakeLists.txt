add_library(grammar_cases STATIC cases.c)
target_link_libraries(grammar_cases PUBLIC grammar)

ballast_test(matcher SOURCES test_matcher.c LIBS grammar_cases)

# For test_grammar.py.
add_executable(grammar_driver driver.c)
target_link_libraries(grammar_driver PRIVATE grammar_cases)
set_target_properties(grammar_driver PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
