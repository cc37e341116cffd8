foreach(name exchanges limits)
  ballast_test(http_${name} SOURCES test_${name}.c client.c rig.c LIBS http llhttp PkgConfig::jansson PkgConfig::nghttp2)
endforeach()

add_executable(http_sample sample_server.c)
target_link_libraries(http_sample PRIVATE http)
set_target_properties(http_sample PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
