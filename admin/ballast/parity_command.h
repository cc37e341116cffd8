/* `ballast parity`: runs the comparison in this process, and prints it. */
#pragma once

#include "worker/parity.h"

typedef struct {
    const char *reference;
    parity_bounds bounds; /* A negative one takes the default for the model and the device. */
    bool json;
} parity_config;

extern const parity_config parity_defaults;
extern const option parity_options[];

int run_parity(const parity_config *config, worker_config worker); /* Returns the exit status. */
