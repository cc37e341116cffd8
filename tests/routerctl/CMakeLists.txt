ballast_test(statistics SOURCES test_statistics.c LIBS statistics)

# Loaded in place of the driver's library by test_against.py.
add_library(fake_nvml MODULE fake_nvml.c)
set_target_properties(fake_nvml PROPERTIES
  OUTPUT_NAME nvidia-ml SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/fake-nvml)
