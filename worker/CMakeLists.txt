add_library(worker STATIC budget.c buffers.c card.c config.c device.c engine.c forward.c host_memory.c prompt_scores.c runner.c step_writer.c submission.c weights.c
  loading.c ranks.c ranks_open.c
  parity.c replicas.c switchboard.c worker.c speculation/costs.c speculation/drafters.c speculation/speculation.c)
target_link_libraries(worker PUBLIC checkpoint proto scheduler
  PRIVATE kernels_check kernels_cpu PkgConfig::xxhash ${CMAKE_DL_LIBS})
