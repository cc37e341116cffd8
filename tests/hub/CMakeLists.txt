# Driven by test_hub.py.
ballast_program(hub_driver SOURCES hub_driver.c LIBS hub)
set_target_properties(hub_driver PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
