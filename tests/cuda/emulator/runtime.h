/* What the stand-ins for libraries need of the runtime. */
#pragma once

#include "tests/cuda/emulator/counts.h"

#include <cuda_runtime.h>

namespace emu {

extern size_t max_shared_bytes; /* For one block. A test may raise it, to take the paths of a larger card. */

extern void (*listener)(emu_launch); /* See emu_only_count. */

/* Whether the range lies within one device allocation. */
bool on_device(const void *memory, size_t n_bytes);

/* Adds work to the stream, or to the graph that it is capturing. */
cudaError_t enqueue(cudaStream_t stream, std::function<void()> work);

bool is_capturing(cudaStream_t stream);

/* For queued work that waits for another host thread's: lets others use the emulator meanwhile. */
void without_card(const std::function<void()> &wait);

} // namespace emu
