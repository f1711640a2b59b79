# The declarations of metalrt.h.

from libc.stdint cimport uint32_t, uint64_t


cdef extern from "metalrt.h" nogil:
    enum:
        MRT_MAX_ARGUMENTS
        MRT_MAX_BYTES
        MRT_MAX_IN_FLIGHT

    ctypedef enum mrt_status:
        MRT_OK
        MRT_TIMEOUT
        MRT_ERROR_ARGUMENT
        MRT_ERROR_NO_DEVICE
        MRT_ERROR_ALLOCATION
        MRT_ERROR_COMPILE

    ctypedef enum mrt_kind:
        MRT_CPU
        MRT_METAL
        MRT_CUDA

    ctypedef enum mrt_storage:
        MRT_SHARED
        MRT_PRIVATE

    ctypedef enum mrt_origin:
        MRT_HOST_POINTER
        MRT_NATIVE_HANDLE

    ctypedef struct mrt_device
    ctypedef struct mrt_buffer
    ctypedef struct mrt_pipeline
    ctypedef struct mrt_encoder
    ctypedef struct mrt_graph

    ctypedef struct mrt_device_info:
        mrt_kind kind
        char name[128]
        char architecture[32]
        uint64_t memory_bytes
        uint64_t max_buffer_bytes
        uint32_t cores
        uint32_t has_matrix

    ctypedef struct mrt_argument:
        const mrt_buffer *buffer
        uint64_t offset
        const void *bytes
        size_t size

    ctypedef struct mrt_dispatch:
        const mrt_pipeline *pipeline
        const mrt_argument *arguments
        uint32_t argument_count
        uint32_t barrier
        uint32_t groups[3]
        uint32_t threads[3]

    const char *mrt_last_error()

    mrt_status mrt_device_open(mrt_kind, uint32_t, mrt_device **)
    void mrt_device_release(mrt_device *)
    const mrt_device_info *mrt_device_describe(const mrt_device *)
    uint64_t mrt_device_workspace(const mrt_device *)
    uint64_t mrt_device_available(const mrt_device *)

    mrt_status mrt_buffer_create(mrt_device *, size_t, mrt_storage, mrt_buffer **)
    mrt_status mrt_buffer_wrap(mrt_device *, mrt_origin, void *, size_t, mrt_buffer **)
    void mrt_buffer_release(mrt_buffer *)
    void *mrt_buffer_contents(const mrt_buffer *)
    void *mrt_buffer_native(const mrt_buffer *)
    uint64_t mrt_buffer_address(const mrt_buffer *)

    mrt_status mrt_pipeline_create(
        mrt_device *, const void *, size_t, const char *, mrt_pipeline **
    )
    void mrt_pipeline_release(mrt_pipeline *)
    uint32_t mrt_pipeline_max_threads(const mrt_pipeline *)

    mrt_status mrt_encoder_create(mrt_device *, mrt_encoder **)
    void mrt_encoder_release(mrt_encoder *)
    void *mrt_encoder_native(const mrt_encoder *)
    mrt_status mrt_encoder_dispatch(mrt_encoder *, const mrt_dispatch *, size_t)
    mrt_status mrt_encoder_submit(mrt_encoder *, uint64_t *)
    uint64_t mrt_encoder_completed(mrt_encoder *)
    mrt_status mrt_encoder_wait(mrt_encoder *, uint64_t, uint32_t)

    mrt_status mrt_graph_create(mrt_device *, const mrt_dispatch *, size_t, mrt_graph **)
    void mrt_graph_release(mrt_graph *)
    mrt_status mrt_encoder_replay(mrt_encoder *, const mrt_graph *, uint64_t *)
    mrt_status mrt_graph_time(const mrt_graph *, double *)

    mrt_status mrt_stream_dispatch(mrt_device *, void *, const mrt_dispatch *, size_t)
