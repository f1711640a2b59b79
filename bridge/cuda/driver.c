#include "driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

cuda_driver cu;

static char load_failure[512];

static const char *describe(CUresult result) {
    const char *text = NULL;
    return cu.GetErrorString(result, &text) == CUDA_SUCCESS && text ? text : "unknown error";
}

static void *resolve(void *library, const char *name) {
    void *function = dlsym(library, name);
    if (!function)
        snprintf(load_failure, sizeof load_failure, "the NVIDIA driver is too old: it lacks %s",
                 name);
    return function;
}

static void load(void) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        snprintf(load_failure, sizeof load_failure, "no NVIDIA driver: %s", dlerror());
        return;
    }
#define X(name, version, ...) cu.name = resolve(library, "cu" #name #version);
    CUDA_FUNCTIONS(X)
#undef X
    if (load_failure[0])
        return;
    const CUresult result = cu.Init(0);
    if (result != CUDA_SUCCESS)
        snprintf(load_failure, sizeof load_failure, "the NVIDIA driver did not start: %s",
                 describe(result));
}

mrt_status cuda_load(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return load_failure[0] ? mrt_backend_fail(MRT_ERROR_NO_DEVICE, "%s", load_failure) : MRT_OK;
}

mrt_status cuda_status(CUresult result, mrt_status failure, const char *subject) {
    if (result == CUDA_SUCCESS)
        return MRT_OK;
    if (failure == MRT_ERROR_COMPILE && cuda_faulted(result))
        failure = MRT_ERROR_EXECUTION;
    return mrt_backend_fail(result == CUDA_ERROR_OUT_OF_MEMORY ? MRT_ERROR_ALLOCATION : failure,
                            "%s failed: %s (CUDA error %d)", subject, describe(result), result);
}
