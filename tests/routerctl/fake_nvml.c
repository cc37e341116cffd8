/* NVML for a machine with two cards. Card 0 is idle, at a low clock. Card 1 is busy, at the clock in the file that
 * FAKE_NVML_CLOCK names. Each reading is acknowledged by making the file FAKE_NVML_CLOCK.MHZ. */
#include <stdio.h>
#include <stdlib.h>

enum { CLOCK_SM = 1, ERROR_INVALID_ARGUMENT = 2, IDLE_MHZ = 345 };

static int cards[2] = {0, 1};

int nvmlInit_v2(void) { return 0; }

int nvmlDeviceGetCount_v2(unsigned *n) {
    *n = 2;
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, int **card) {
    *card = &cards[index];
    return 0;
}

int nvmlDeviceGetUtilizationRates(const int *card, unsigned gpu_and_memory[2]) {
    gpu_and_memory[0] = *card ? 90 : 0;
    gpu_and_memory[1] = 0;
    return 0;
}

int nvmlDeviceGetClockInfo(const int *card, int kind, unsigned *mhz) {
    const char *path = getenv("FAKE_NVML_CLOCK");
    FILE *file = kind == CLOCK_SM && path ? fopen(path, "r") : NULL;
    if (!file) return ERROR_INVALID_ARGUMENT;
    char text[4096];
    *mhz = *card && fgets(text, sizeof text, file) ? (unsigned)strtoul(text, NULL, 10) : IDLE_MHZ;
    fclose(file);
    snprintf(text, sizeof text, "%s.%u", path, *mhz);
    if ((file = fopen(text, "w"))) fclose(file);
    return 0;
}
