/* What metalrt.c and encoder.c share. */
#ifndef METALRT_HANDLES_H
#define METALRT_HANDLES_H

#include "backend.h"

#include <stdlib.h>

#define TRY(call)                                                                                  \
    do {                                                                                           \
        mrt_status status_ = (call);                                                               \
        if (status_ != MRT_OK)                                                                     \
            return status_;                                                                        \
    } while (0)

#define REQUIRE(condition)                                                                         \
    do {                                                                                           \
        if (!(condition))                                                                          \
            return mrt_backend_fail(MRT_ERROR_ARGUMENT, "%s requires %s", __func__, #condition);   \
    } while (0)

/* GPU drivers do not survive a fork, so a child must not even release what it inherited. */
bool mrt_inherited(const mrt_device *device);
mrt_status mrt_usable(const mrt_device *device);

static inline mrt_status out_of_memory(void) {
    return mrt_backend_fail(MRT_ERROR_ALLOCATION, "out of host memory");
}

/* Frees a handle whose creation failed. */
static inline mrt_status created(mrt_status status, void *handle) {
    if (status != MRT_OK)
        free(handle);
    return status;
}

#endif
