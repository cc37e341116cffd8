add_library(scheduler STATIC admission.c scheduler.c snapshots.c)
target_link_libraries(scheduler PUBLIC kvcache)
