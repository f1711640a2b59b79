/* libmetalrt: device, buffer, pipeline, encoder and graph handles over Metal, CUDA and the CPU.
 *
 * The library knows no op: work is a list of dispatches. No function aborts. One that fails leaves
 * its outputs unset and its handles usable, and mrt_last_error() says why.
 *
 * The caller owns every handle that it creates, releases a device last, and keeps the buffers,
 * pipelines and graphs of queued work alive until that work has finished. Releasing NULL does
 * nothing. Any thread may call any function, but calls that queue work on one GPU encoder must not
 * overlap; mrt_encoder_wait and mrt_encoder_completed may overlap anything.
 */
#ifndef METALRT_H
#define METALRT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MRT_API __attribute__((visibility("default")))

#define MRT_MAX_ARGUMENTS 31 /* per dispatch */
#define MRT_MAX_BYTES 4096   /* per by-value argument */
#define MRT_MAX_IN_FLIGHT 32 /* unfinished submissions per encoder; a further one blocks */

typedef enum mrt_status {
    MRT_OK = 0,
    MRT_TIMEOUT = 1,
    MRT_ERROR_ARGUMENT = 2,
    MRT_ERROR_NO_DEVICE = 3, /* also: a GPU handle used in a forked child */
    MRT_ERROR_ALLOCATION = 4,
    MRT_ERROR_COMPILE = 5,
    MRT_ERROR_EXECUTION = 6,
} mrt_status;

typedef enum mrt_kind { MRT_CPU = 0, MRT_METAL = 1, MRT_CUDA = 2 } mrt_kind;

typedef enum mrt_storage {
    MRT_SHARED = 0,  /* the host can read and write it */
    MRT_PRIVATE = 1, /* only the device can */
} mrt_storage;

typedef enum mrt_origin {
    MRT_HOST_POINTER = 0,  /* CPU: any memory; Metal: whole pages; CUDA: page-locked memory */
    MRT_NATIVE_HANDLE = 1, /* Metal: an id<MTLBuffer>; CUDA: a device pointer; CPU: a pointer */
} mrt_origin;

typedef struct mrt_device mrt_device;
typedef struct mrt_buffer mrt_buffer;
typedef struct mrt_pipeline mrt_pipeline;
typedef struct mrt_encoder mrt_encoder;
typedef struct mrt_graph mrt_graph;

/* The library owns this struct, and later versions may add fields at its end. */
typedef struct mrt_device_info {
    mrt_kind kind;
    char name[128];
    char architecture[32]; /* "avx512", "avx2", "neon", "baseline"; "apple7"; "sm_90" */
    uint64_t memory_bytes;
    uint64_t max_buffer_bytes;
    uint32_t cores;      /* CPU threads in use, or GPU cores; 0 if unknown */
    uint32_t has_matrix; /* simdgroup_matrix, or tensor cores */
} mrt_device_info;

/* One kernel argument: `size` bytes by value if `bytes` is set, else `offset` bytes into `buffer`.
 * With neither, `offset` is a raw address on the CPU and CUDA; on every device 0 stands for an
 * argument that the kernel will not touch. */
typedef struct mrt_argument {
    const mrt_buffer *buffer;
    uint64_t offset;
    const void *bytes;
    size_t size;
} mrt_argument;

/* One kernel launch. Dispatches may overlap unless a barrier or a submission separates them.
 * A CPU kernel splits its own work, and ignores `groups` and `threads`. */
typedef struct mrt_dispatch {
    const mrt_pipeline *pipeline;
    const mrt_argument *arguments; /* argument i is [[buffer(i)]] */
    uint32_t argument_count;
    uint32_t barrier; /* non-zero: start after every earlier dispatch has finished */
    uint32_t groups[3];
    uint32_t threads[3];
} mrt_dispatch;

/* The message of this thread's last failure, valid until its next one. */
MRT_API const char *mrt_last_error(void);

/* Opens the `index`th device of a kind. */
MRT_API mrt_status mrt_device_open(mrt_kind kind, uint32_t index, mrt_device **device);
MRT_API void mrt_device_release(mrt_device *device);
MRT_API const mrt_device_info *mrt_device_describe(const mrt_device *device);
/* Bytes of working memory that the device holds outside any buffer, for its own kernels. */
MRT_API uint64_t mrt_device_workspace(const mrt_device *device);
/* An estimate of the bytes that can still be allocated, given what is in use now. */
MRT_API uint64_t mrt_device_available(const mrt_device *device);

/* Allocates `size` > 0 uninitialised bytes, aligned to at least 64. */
MRT_API mrt_status mrt_buffer_create(mrt_device *device, size_t size, mrt_storage storage,
                                     mrt_buffer **buffer);
/* Borrows the first `size` > 0 bytes of memory that the caller keeps alive. */
MRT_API mrt_status mrt_buffer_wrap(mrt_device *device, mrt_origin origin, void *memory, size_t size,
                                   mrt_buffer **buffer);
MRT_API void mrt_buffer_release(mrt_buffer *buffer);
/* The host's pointer to the memory, or NULL if it is private. */
MRT_API void *mrt_buffer_contents(const mrt_buffer *buffer);
/* What MRT_NATIVE_HANDLE takes. It is borrowed from the buffer. */
MRT_API void *mrt_buffer_native(const mrt_buffer *buffer);
/* A position for the first byte, such that two buffers share memory only if their ranges meet. */
MRT_API uint64_t mrt_buffer_address(const mrt_buffer *buffer);

/* Builds the kernel `name`. `code` is shading-language source on Metal and a cubin or PTX on CUDA.
 * The CPU ignores it, and looks `name` up among the kernels built into the library.
 * After MRT_ERROR_COMPILE, mrt_last_error() holds the compiler's log. */
MRT_API mrt_status mrt_pipeline_create(mrt_device *device, const void *code, size_t size,
                                       const char *name, mrt_pipeline **pipeline);
MRT_API void mrt_pipeline_release(mrt_pipeline *pipeline);
/* The most threads that a group of this pipeline may have. */
MRT_API uint32_t mrt_pipeline_max_threads(const mrt_pipeline *pipeline);

/* An encoder collects dispatches into submissions, which are numbered from 1 by tickets. Each
 * starts after the one before it ends. Releasing an encoder waits for its submissions, and drops
 * what is not yet submitted. */
MRT_API mrt_status mrt_encoder_create(mrt_device *device, mrt_encoder **encoder);
MRT_API void mrt_encoder_release(mrt_encoder *encoder);
/* The id<MTLCommandQueue> or CUstream, borrowed; NULL on the CPU. */
MRT_API void *mrt_encoder_native(const mrt_encoder *encoder);
/* Adds dispatches to the next submission, copying their by-value arguments. If any is invalid,
 * none is added. The CPU runs them before returning. */
MRT_API mrt_status mrt_encoder_dispatch(mrt_encoder *encoder, const mrt_dispatch *dispatches,
                                        size_t count);
/* Submits what has been added, even if that is nothing, without waiting for it. */
MRT_API mrt_status mrt_encoder_submit(mrt_encoder *encoder, uint64_t *ticket);
/* The ticket of the newest submission that has finished, well or badly; 0 if none has. */
MRT_API uint64_t mrt_encoder_completed(mrt_encoder *encoder);
/* Waits for a submission, for at most `timeout_ms` (then MRT_TIMEOUT). The first failure of any
 * finished one is kept, and returned by the next wait as MRT_ERROR_EXECUTION. */
MRT_API mrt_status mrt_encoder_wait(mrt_encoder *encoder, uint64_t ticket, uint32_t timeout_ms);

/* Checks and copies a list of dispatches, for replay. Metal runs a long list as several command
 * buffers, and a `barrier` of 2 asks for a new one there, to keep heavy work under the watchdog. */
MRT_API mrt_status mrt_graph_create(mrt_device *device, const mrt_dispatch *dispatches,
                                    size_t count, mrt_graph **graph);
MRT_API void mrt_graph_release(mrt_graph *graph);
/* Adds a graph behind a barrier, and submits. */
MRT_API mrt_status mrt_encoder_replay(mrt_encoder *encoder, const mrt_graph *graph,
                                      uint64_t *ticket);
/* Runs a graph once on a queue of its own, waits for it, and gives its device time. The caller
 * first waits for other work on the graph's buffers. */
MRT_API mrt_status mrt_graph_time(const mrt_graph *graph, double *seconds);

/* Like mrt_encoder_dispatch, but in order on the caller's own CUstream, which may be capturing.
 * On the CPU it runs the dispatches and ignores `stream`. Metal refuses it. */
MRT_API mrt_status mrt_stream_dispatch(mrt_device *device, void *stream,
                                       const mrt_dispatch *dispatches, size_t count);

#ifdef __cplusplus
}
#endif

#endif
