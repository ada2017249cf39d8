/* A stand-in for the few calls of NVIDIA's driver that launch a kernel. It refuses what the driver's
   manual says is refused, and keeps what it was last given. */
#include <dlfcn.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, INVALID_DEVICE = 101, INVALID_IMAGE = 200,
       INVALID_CONTEXT = 201, NOT_FOUND = 500 };

long launches, blocks, threads, stream;
/* Unless it is negative, no other thread runs. */
long only = -1;
/* Any launch reports this. */
long failure;
/* How many contexts have been pushed and not popped, in all threads. */
long contexts;
static __thread long own_contexts;
static int primary;

int cuDeviceGet(int *device, int ordinal) { return (*device = ordinal) ? INVALID_DEVICE : SUCCESS; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return *context = &primary, SUCCESS; }

int cuCtxPushCurrent(void *context) {
    if (context != &primary) return INVALID_CONTEXT;
    return contexts++, own_contexts++, SUCCESS;
}

int cuCtxPopCurrent(void **context) {
    if (!own_contexts) return INVALID_CONTEXT;
    return contexts--, own_contexts--, SUCCESS;
}

int cuModuleLoadData(void **module, const char *image) {
    if (!own_contexts) return INVALID_CONTEXT;
    return (*module = dlopen(image, RTLD_NOW)) ? SUCCESS : INVALID_IMAGE;
}

int cuModuleGetFunction(void **function, void *module, const char *name) {
    *function = dlsym(module, "grid");
    return dlsym(module, name) ? SUCCESS : NOT_FOUND;
}

int cuLaunchKernel(void (*grid)(unsigned, unsigned, void **, long), unsigned grid_x, unsigned grid_y,
                   unsigned grid_z, unsigned block_x, unsigned block_y, unsigned block_z,
                   unsigned shared_bytes, void *on, void **parameters, void **extra) {
    if (!own_contexts) return INVALID_CONTEXT;
    if (!grid_x || !block_x || block_x > 1024 || grid_y * grid_z * block_y * block_z != 1 || extra)
        return INVALID_VALUE;
    if (failure) return failure;
    launches++, blocks = grid_x, threads = block_x, stream = (long)on;
    grid(grid_x, block_x, parameters, only);
    return SUCCESS;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *status) {
    return (*function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name)) ? SUCCESS : NOT_FOUND;
}
