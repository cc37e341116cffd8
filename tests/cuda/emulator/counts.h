/* What the emulated card has been asked to do so far. Tests in C read it too. */
#pragma once

typedef struct {
    unsigned queued; /* Kernels, copies and graphs put on a stream; a graph counts once. */
    unsigned uploads, graph_launches;
    unsigned read_backs; /* Copies to the host that ran, in a graph or not. */
    unsigned waits;
} emu_counts;

#ifdef __cplusplus
extern "C" emu_counts emu_count;
#else
extern emu_counts emu_count;
#endif
