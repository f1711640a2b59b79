/* What the files of the CUDA back end share. */
#ifndef METALRT_CUDA_INTERNAL_H
#define METALRT_CUDA_INTERNAL_H

#include "driver.h"

typedef struct {
    CUdevice handle;
    CUcontext context; /* the primary one, which PyTorch and the CUDA runtime use too */
    int ordinal;
} cuda_device;

typedef struct {
    bool pushed, relaxed;
    unsigned capture_mode;
} cuda_scope;

cuda_scope cuda_enter(const mrt_device *device, bool relaxed);
void cuda_leave(cuda_scope *scope);

#define CUDA_SCOPE(device, relaxed)                                                                \
    cuda_scope scope_ __attribute__((cleanup(cuda_leave), unused)) = cuda_enter(device, relaxed)

/* Makes the device's context current until the block ends. It serves for queueing work. */
#define WITH_CONTEXT(device) CUDA_SCOPE(device, false)
/* The same, for calls that would otherwise spoil a stream capture in progress on any thread. */
#define OUTSIDE_CAPTURE(device) CUDA_SCOPE(device, true)

/* A dispatch's arguments as the driver takes them. It points into the dispatch. */
typedef struct {
    CUfunction function;
    void *parameters[MRT_MAX_ARGUMENTS];
    uint64_t words[MRT_MAX_ARGUMENTS][2];
} cuda_arguments;

void cuda_pack(const mrt_dispatch *dispatch, cuda_arguments *packed);

mrt_status cuda_buffer_create(mrt_buffer *buffer, mrt_storage storage);
mrt_status cuda_buffer_wrap(mrt_buffer *buffer, mrt_origin origin, void *memory);
void cuda_buffer_release(mrt_buffer *buffer);

mrt_status cuda_pipeline_create(mrt_pipeline *pipeline, const void *code, size_t size);
void cuda_pipeline_release(mrt_pipeline *pipeline);
mrt_status cuda_dispatch_check(const mrt_dispatch *dispatch);
mrt_status cuda_stream_dispatch(mrt_device *device, void *stream, const mrt_dispatch *dispatches,
                                size_t count);

mrt_status cuda_encoder_create(mrt_encoder *encoder);
void cuda_encoder_release(mrt_encoder *encoder);
mrt_status cuda_dispatch(mrt_encoder *encoder, const mrt_dispatch *dispatches, size_t count);
mrt_status cuda_submit(mrt_encoder *encoder, uint64_t ticket);
uint64_t cuda_completed(mrt_encoder *encoder);
bool cuda_wait(mrt_encoder *encoder, uint64_t ticket, uint32_t timeout_ms);
mrt_status cuda_take_failure(mrt_encoder *encoder);

mrt_status cuda_graph_create(mrt_graph *graph);
void cuda_graph_release(mrt_graph *graph);
mrt_status cuda_graph_launch(mrt_encoder *encoder, const mrt_graph *graph);
mrt_status cuda_graph_time(const mrt_graph *graph, double *seconds);

#endif
