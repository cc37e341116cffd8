#include "worker/replica/device.h"

#include "common/log.h"
#include "worker/config.h"

#include <dlfcn.h>

static bool open_with(device *dev, const op_backend *ops, op_options options, errmsg *err) {
    *dev = (device){.ops = ops, .options = options};
    dev->handle = ops->open(&dev->options, &dev->info, err);
    return dev->handle;
}

bool device_open_backend(device *dev, const op_backend *ops, int n_threads, errmsg *err) {
    return open_with(dev, ops, (op_options){.n_threads = n_threads}, err);
}

static bool open_cuda(device *dev, int gpu, int n_threads, errmsg *err) {
    void *library = dlopen("libballast-cuda.so", RTLD_NOW | RTLD_LOCAL);
    const op_backend *(*backend)(void) = library ? dlsym(library, "op_backend_cuda") : NULL;
    if (!backend) return err_set(err, "the CUDA back end did not load (%s)", dlerror());
    if (open_with(dev, backend(), (op_options){.index = gpu, .n_threads = n_threads}, err)) return true;
    dlclose(library); /* cuBLASLt holds over 100 MiB, which a CPU's budget does not count. */
    return false;
}

static bool has_first_gpu(void) {
    device first = {0};
    errmsg unused;
    bool opened = open_cuda(&first, 0, 1, &unused);
    device_close(&first);
    return opened;
}

bool device_open(device *dev, int kind, int gpu, int n_threads, errmsg *err) {
    if (kind != DEVICE_CPU) {
        if (open_cuda(dev, gpu, n_threads, err)) return true;
        if (gpu && has_first_gpu()) return err_prefix(err, "each replica and each rank needs a GPU of its own");
        if (kind == DEVICE_CUDA) return err_prefix(err, "--device cuda");
        log_info("not using a GPU: %s", err->text);
    }
    return device_open_backend(dev, op_backend_cpu(), n_threads, err);
}

void device_close(device *dev) {
    ranks_free(dev->ranks);
    if (dev->handle) dev->ops->close(dev->handle);
    *dev = (device){0};
}

const char *device_numerics(const device *dev) {
    return dev->ops->numerics ? dev->ops->numerics(dev->handle) : dev->info.numerics;
}
