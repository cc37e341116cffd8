#include "worker/device.h"

#include "common/log.h"
#include "worker/config.h"

#include <dlfcn.h>

bool device_open_backend(device *dev, const op_backend *ops, int n_threads, errmsg *err) {
    *dev = (device){.ops = ops, .options = {.n_threads = n_threads}};
    dev->handle = ops->open(&dev->options, &dev->info, err);
    return dev->handle;
}

static bool open_cuda(device *dev, int n_threads, errmsg *err) {
    void *library = dlopen("libballast-cuda.so", RTLD_NOW | RTLD_LOCAL);
    const op_backend *(*backend)(void) = library ? dlsym(library, "op_backend_cuda") : NULL;
    if (!backend) return err_set(err, "the CUDA back end did not load (%s)", dlerror());
    if (device_open_backend(dev, backend(), n_threads, err)) return true;
    dlclose(library); /* cuBLASLt holds over 100 MiB, which a CPU's budget does not count. */
    return false;
}

bool device_open(device *dev, int kind, int n_threads, errmsg *err) {
    if (kind != DEVICE_CPU) {
        if (open_cuda(dev, n_threads, err)) return true;
        if (kind == DEVICE_CUDA) return err_prefix(err, "--device cuda");
        log_info("not using a GPU: %s", err->text);
    }
    return device_open_backend(dev, op_backend_cpu(), n_threads, err);
}

void device_close(device *dev) {
    if (dev->handle) dev->ops->close(dev->handle);
    *dev = (device){0};
}
