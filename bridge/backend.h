/* What a back end implements. The front of the library allocates handles, checks arguments and
 * counts tickets, so a back end sees only valid calls, and none in a forked child unless it is the
 * CPU. */
#ifndef METALRT_BACKEND_H
#define METALRT_BACKEND_H

#include "metalrt.h"

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct mrt_backend mrt_backend;

/* In each handle, `state` belongs to the back end. */
struct mrt_device {
    const mrt_backend *backend;
    mrt_device_info info;
    unsigned forks; /* how many forks lay behind the process that opened it */
    void *state;
};

struct mrt_buffer {
    mrt_device *device;
    size_t size;
    bool borrowed;
    void *contents;
    void *native;
    uint64_t address;
    void *state;
};

struct mrt_pipeline {
    mrt_device *device;
    char *name;
    uint32_t max_threads;
    void *state;
};

struct mrt_encoder {
    mrt_device *device;
    uint64_t submitted; /* the newest ticket; accessed atomically */
    void *native;
    void *state;
};

struct mrt_graph {
    mrt_device *device;
    mrt_dispatch *dispatches;
    size_t count;
    void *state;
};

/* A function that creates something fills in the handle, or fails and leaves nothing to release.
 * Entries marked optional may be NULL. */
struct mrt_backend {
    mrt_status (*device_open)(mrt_device *device, uint32_t index);
    void (*device_release)(mrt_device *device);
    uint64_t (*device_workspace)(const mrt_device *device); /* optional */
    uint64_t (*device_available)(const mrt_device *device);

    mrt_status (*buffer_create)(mrt_buffer *buffer, mrt_storage storage);
    mrt_status (*buffer_wrap)(mrt_buffer *buffer, mrt_origin origin, void *memory);
    void (*buffer_release)(mrt_buffer *buffer);

    mrt_status (*pipeline_create)(mrt_pipeline *pipeline, const void *code, size_t size);
    void (*pipeline_release)(mrt_pipeline *pipeline); /* optional */
    /* Optional: the back end's own checks, made before any dispatch of a list is encoded. */
    mrt_status (*dispatch_check)(const mrt_dispatch *dispatch);

    /* A back end that finishes work inside `dispatch` leaves the other six NULL. */
    mrt_status (*dispatch)(mrt_encoder *encoder, const mrt_dispatch *dispatches, size_t count);
    mrt_status (*encoder_create)(mrt_encoder *encoder);
    void (*encoder_release)(mrt_encoder *encoder); /* its submissions have finished */
    /* Submission `ticket` - MRT_MAX_IN_FLIGHT has finished. On failure the ticket is not used up.
     */
    mrt_status (*submit)(mrt_encoder *encoder, uint64_t ticket);
    uint64_t (*completed)(mrt_encoder *encoder);
    /* Whether the submission finished in time. */
    bool (*wait)(mrt_encoder *encoder, uint64_t ticket, uint32_t timeout_ms);
    /* Reports the first failure of a finished submission, and forgets it. */
    mrt_status (*take_failure)(mrt_encoder *encoder);

    /* Optional, all three. Without the last, a replay passes the graph's list to `dispatch`. The
     * list's first dispatch always has a barrier. */
    mrt_status (*graph_create)(mrt_graph *graph);
    void (*graph_release)(mrt_graph *graph);
    mrt_status (*graph_launch)(mrt_encoder *encoder, const mrt_graph *graph);
    mrt_status (*graph_time)(const mrt_graph *graph, double *seconds);

    /* Optional. */
    mrt_status (*stream_dispatch)(mrt_device *device, void *stream, const mrt_dispatch *dispatches,
                                  size_t count);
};

/* Sets this thread's error message, and returns `status`. It is exported for a back end that is
 * linked as a library of its own, and is not part of the API. */
MRT_API mrt_status mrt_backend_fail(mrt_status status, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Weak, so that a back end is available exactly when it has been linked in. */
MRT_API extern const mrt_backend mrt_cpu_backend __attribute__((weak));
MRT_API extern const mrt_backend mrt_metal_backend __attribute__((weak));
MRT_API extern const mrt_backend mrt_cuda_backend __attribute__((weak));

#ifdef __cplusplus
}
#endif

#endif
