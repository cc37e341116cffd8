add_library(worker STATIC
  budget.c buffers.c card.c config.c device.c engine.c forward.c host_memory.c loading.c parity.c prompt_scores.c
  ranks.c ranks_open.c replicas.c runner.c step_writer.c submission.c switchboard.c vocabulary.c weights.c worker.c
  speculation/costs.c speculation/drafters.c speculation/shortlist.c speculation/speculation.c)
target_link_libraries(worker PUBLIC checkpoint grammar proto scheduler
  PRIVATE kernels_check kernels_cpu PkgConfig::xxhash ${CMAKE_DL_LIBS})
