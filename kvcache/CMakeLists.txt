add_library(kvcache STATIC pool.c tree.c)
target_link_libraries(kvcache PUBLIC common)
