/* The Metal back end: the entries of mrt_backend, and what they share.
 *
 * Handles hold Objective-C objects as retained void pointers. State structs hold them in strong
 * fields, so they come from calloc, and those fields are set to nil before free. Every entry has
 * its own autorelease pool, since the caller's thread may have none. */
#ifndef METALRT_METAL_INTERNAL_H
#define METALRT_METAL_INTERNAL_H

#import <Foundation/Foundation.h>
#import <Metal/Metal.h>

#include <pthread.h>
#include <sys/queue.h>

#include "backend.h"

#if __MAC_OS_X_VERSION_MAX_ALLOWED < 140000
#error "metalrt needs the macOS 14 SDK or later: update Xcode or its Command Line Tools"
#endif

/* Whether the SDK declares what macOS 15 added. Each use also asks the running system, through
 * respondsToSelector:, which the compiler does not count as a guard. */
#define MRT_SDK_15 (__MAC_OS_X_VERSION_MAX_ALLOWED >= 150000)
#pragma clang diagnostic ignored "-Wunguarded-availability-new"

/* Ends a message about memory, which would otherwise read as if the Mac had less than it has. */
#define RAISE_WORKING_SET                                                                          \
    "; macOS gives the GPU only a part of the Mac's memory, which "                                \
    "`sudo sysctl iogpu.wired_limit_mb=N` raises"

typedef struct {
    id<MTLDevice> gpu;
    id<MTLBuffer> placeholder; /* bound in place of an absent argument */
    id residency;              /* an id<MTLResidencySet>, or nil */
    uint64_t allocated_bytes;  /* accessed atomically */
    pthread_mutex_t lock;      /* guards the set, and what follows */
    uint64_t private_end;      /* of the positions given to private buffers */
    LIST_HEAD(, metal_private) private_buffers;
} metal_device;

/* What a kernel needs of the argument in one slot; all zero if it reads nothing there. */
typedef struct {
    size_t size, alignment;
    bool written;
} metal_slot;

typedef struct {
    id<MTLComputePipelineState> native;
    uint32_t slot_count;
    metal_slot slots[MRT_MAX_ARGUMENTS];
} metal_pipeline;

/* A compute pass, and what is set in it. The command buffer keeps those objects alive. */
typedef struct {
    id<MTLComputeCommandEncoder> native;
    const mrt_pipeline *pipeline; /* NULL before the first dispatch */
    void *buffers[MRT_MAX_ARGUMENTS];
    uint64_t offsets[MRT_MAX_ARGUMENTS];
} metal_pass;

static inline metal_device *metal_device_of(const mrt_device *device) {
    return device->state;
}

static inline const char *metal_describe(NSError *error) {
    const char *text = error.localizedDescription.UTF8String;
    return text ? text : "Metal gave no reason";
}

/* Keeps the device's own buffers wired between runs, on systems that can; else these do nothing. */
void metal_residency_open(metal_device *device);
void metal_residency_attach(metal_device *device, id<MTLCommandQueue> queue);
void metal_residency_set(metal_device *device, id<MTLBuffer> buffer, bool resident);
void metal_residency_close(metal_device *device);

mrt_status metal_buffer_create(mrt_buffer *buffer, mrt_storage storage);
mrt_status metal_buffer_wrap(mrt_buffer *buffer, mrt_origin origin, void *memory);
void metal_buffer_release(mrt_buffer *buffer);

mrt_status metal_pipeline_create(mrt_pipeline *pipeline, const void *code, size_t size);
void metal_pipeline_release(mrt_pipeline *pipeline);
mrt_status metal_dispatch_check(const mrt_dispatch *dispatch);

void metal_pass_open(metal_pass *pass, id<MTLComputeCommandEncoder> native);
void metal_pass_encode(metal_pass *pass, const mrt_dispatch *dispatch);

mrt_status metal_encoder_create(mrt_encoder *encoder);
void metal_encoder_release(mrt_encoder *encoder);
mrt_status metal_dispatch(mrt_encoder *encoder, const mrt_dispatch *dispatches, size_t count);
mrt_status metal_submit(mrt_encoder *encoder, uint64_t ticket);
uint64_t metal_completed(mrt_encoder *encoder);
bool metal_wait(mrt_encoder *encoder, uint64_t ticket, uint32_t timeout_ms);
mrt_status metal_take_failure(mrt_encoder *encoder);
mrt_status metal_graph_launch(mrt_encoder *encoder, const mrt_graph *graph);
mrt_status metal_graph_time(const mrt_graph *graph, double *seconds);

#endif
