#include "admin/routerctl/bench/gpu_clocks.h"

#include "common/util.h"

#include <dlfcn.h>
#include <stdbool.h>

enum { NVML_CLOCK_SM = 1, BUSY_PERCENT = 20 };

typedef struct {
    unsigned gpu, memory;
} nvml_utilization;

/* The library comes with the driver, so it is found at run time. Each call returns 0 for success. */
static struct {
    bool tried;
    unsigned n_cards;
    int (*handle)(unsigned index, void **card);
    int (*utilization)(void *card, nvml_utilization *percent);
    int (*clock)(void *card, int kind, unsigned *mhz);
} nvml;

void gpu_clocks_prepare(void) {
    if (nvml.tried) return;
    nvml.tried = true;
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    if (!library) return;
    int (*init)(void) = dlsym(library, "nvmlInit_v2");
    int (*count)(unsigned *n) = dlsym(library, "nvmlDeviceGetCount_v2");
    nvml.handle = dlsym(library, "nvmlDeviceGetHandleByIndex_v2");
    nvml.utilization = dlsym(library, "nvmlDeviceGetUtilizationRates");
    nvml.clock = dlsym(library, "nvmlDeviceGetClockInfo");
    if (!init || !count || !nvml.handle || !nvml.utilization || !nvml.clock || init() || count(&nvml.n_cards))
        nvml.n_cards = 0;
}

void clock_range_widen(clock_range *range, clock_range other) {
    if (!other.lowest_mhz) return;
    range->lowest_mhz = range->lowest_mhz ? MIN(range->lowest_mhz, other.lowest_mhz) : other.lowest_mhz;
    range->highest_mhz = MAX(range->highest_mhz, other.highest_mhz);
}

clock_range gpu_clocks_read(void) {
    clock_range range = {0};
    for (unsigned i = 0, mhz; i < nvml.n_cards; i++) {
        void *card;
        nvml_utilization percent;
        if (nvml.handle(i, &card) || nvml.utilization(card, &percent) || percent.gpu < BUSY_PERCENT) continue;
        if (!nvml.clock(card, NVML_CLOCK_SM, &mhz)) clock_range_widen(&range, (clock_range){mhz, mhz});
    }
    return range;
}
