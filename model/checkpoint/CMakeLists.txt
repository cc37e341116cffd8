add_library(checkpoint STATIC config.c fields.c files.c rope.c safetensors.c texts.c)
target_link_libraries(checkpoint PUBLIC common PRIVATE PkgConfig::jansson PkgConfig::xxhash)
add_subdirectory(hub)
