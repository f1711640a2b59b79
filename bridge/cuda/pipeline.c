/* Kernels: loading them, matching arguments to their parameters, and launching them.
 *
 * A kernel has one parameter for each buffer slot. The driver tells only their sizes, so one of 8
 * bytes is taken for a pointer, and an 8-byte value is declared with a ninth byte of padding. */
#include "internal.h"

#include <stdlib.h>
#include <string.h>

enum { POINTER_SIZE = 8, PADDED_WORD_SIZE = 9 };

static const uint32_t MAX_GROUPS[3] = {0x7fffffff, 65535, 65535};
static const uint32_t MAX_THREADS_Z = 64;

typedef struct {
    CUmodule module;
    CUfunction function;
    uint32_t parameter_count;
    size_t sizes[MRT_MAX_ARGUMENTS + 1];
} cuda_pipeline;

static mrt_status load_module(CUmodule *module, const void *code, size_t size) {
    /* The driver takes no length: PTX must end in a zero, and a cubin must be aligned. */
    char *image = calloc(size + 1, 1);
    if (!image)
        return cuda_status(CUDA_ERROR_OUT_OF_MEMORY, MRT_ERROR_COMPILE, "loading a kernel");
    memcpy(image, code, size);
    char log[4096] = "";
    unsigned options[] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
    void *values[] = {log, (void *)(sizeof log - 1)};
    const CUresult result = cu.ModuleLoadDataEx(module, image, 2, options, values);
    free(image);
    if (result != CUDA_SUCCESS && !cuda_faulted(result) && log[0])
        return mrt_backend_fail(MRT_ERROR_COMPILE, "%s", log);
    return cuda_status(result, MRT_ERROR_COMPILE, "loading a kernel");
}

static mrt_status find_kernel(mrt_pipeline *pipeline, cuda_pipeline *state) {
    int max_threads = 0;
    CUresult result = cu.ModuleGetFunction(&state->function, state->module, pipeline->name);
    if (result == CUDA_ERROR_NOT_FOUND)
        return mrt_backend_fail(MRT_ERROR_COMPILE, "the source has no kernel named %s",
                                pipeline->name);
    CUDA_STEP(result, FuncGetAttribute, &max_threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
              state->function);
    pipeline->max_threads = (uint32_t)max_threads;
    for (uint32_t i = 0; result == CUDA_SUCCESS && i <= MRT_MAX_ARGUMENTS; i++) {
        size_t offset;
        result = cu.FuncGetParamInfo(state->function, i, &offset, &state->sizes[i]);
        if (result == CUDA_ERROR_INVALID_VALUE) { /* past the last one */
            state->parameter_count = i;
            return MRT_OK;
        }
    }
    if (result != CUDA_SUCCESS)
        return cuda_status(result, MRT_ERROR_COMPILE, "loading a kernel");
    return mrt_backend_fail(MRT_ERROR_COMPILE, "%s has more than %d parameters", pipeline->name,
                            MRT_MAX_ARGUMENTS);
}

mrt_status cuda_pipeline_create(mrt_pipeline *pipeline, const void *code, size_t size) {
    OUTSIDE_CAPTURE(pipeline->device);
    cuda_pipeline *state = pipeline->state = calloc(1, sizeof *state);
    if (!state)
        return cuda_status(CUDA_ERROR_OUT_OF_MEMORY, MRT_ERROR_COMPILE, "loading a kernel");
    mrt_status status = load_module(&state->module, code, size);
    if (status == MRT_OK && (status = find_kernel(pipeline, state)) != MRT_OK)
        cu.ModuleUnload(state->module);
    if (status != MRT_OK)
        free(state);
    return status;
}

void cuda_pipeline_release(mrt_pipeline *pipeline) {
    OUTSIDE_CAPTURE(pipeline->device);
    cuda_pipeline *state = pipeline->state;
    cu.ModuleUnload(state->module);
    free(state);
}

static mrt_status check_argument(const char *kernel, uint32_t slot, const mrt_argument *argument,
                                 size_t size) {
    if (size == POINTER_SIZE)
        return argument->bytes ? mrt_backend_fail(MRT_ERROR_ARGUMENT,
                                                  "%s: argument %u is a pointer, so on CUDA it "
                                                  "must be a buffer, got bytes",
                                                  kernel, slot)
                               : MRT_OK;
    const size_t needed = size == PADDED_WORD_SIZE ? size - 1 : size;
    if (!argument->bytes)
        return mrt_backend_fail(MRT_ERROR_ARGUMENT,
                                "%s: argument %u is a constant reference, so on CUDA it must be "
                                "bytes (%zu of them); to pass a buffer, declare a pointer",
                                kernel, slot, needed);
    if (argument->size < needed)
        return mrt_backend_fail(MRT_ERROR_ARGUMENT, "%s: argument %u must have %zu bytes, got %zu",
                                kernel, slot, needed, argument->size);
    return MRT_OK;
}

mrt_status cuda_dispatch_check(const mrt_dispatch *dispatch) {
    const char *name = dispatch->pipeline->name;
    const cuda_pipeline *state = dispatch->pipeline->state;
    for (int axis = 0; axis < 3; axis++)
        if (dispatch->groups[axis] > MAX_GROUPS[axis])
            return mrt_backend_fail(MRT_ERROR_ARGUMENT,
                                    "%s: groups[%d] must be at most %u on CUDA, got %u", name, axis,
                                    MAX_GROUPS[axis], dispatch->groups[axis]);
    if (dispatch->threads[2] > MAX_THREADS_Z)
        return mrt_backend_fail(MRT_ERROR_ARGUMENT,
                                "%s: threads[2] must be at most %u on CUDA, got %u", name,
                                MAX_THREADS_Z, dispatch->threads[2]);
    if (dispatch->argument_count < state->parameter_count)
        return mrt_backend_fail(MRT_ERROR_ARGUMENT, "%s takes %u arguments, got %u", name,
                                state->parameter_count, dispatch->argument_count);
    mrt_status status = MRT_OK;
    for (uint32_t i = 0; i < state->parameter_count && status == MRT_OK; i++)
        status = check_argument(name, i, &dispatch->arguments[i], state->sizes[i]);
    return status;
}

void cuda_pack(const mrt_dispatch *dispatch, cuda_arguments *packed) {
    const cuda_pipeline *state = dispatch->pipeline->state;
    packed->function = state->function;
    for (uint32_t i = 0; i < state->parameter_count; i++) {
        const mrt_argument *argument = &dispatch->arguments[i];
        uint64_t *words = packed->parameters[i] = packed->words[i];
        if (!argument->bytes) {
            words[0] = (argument->buffer ? argument->buffer->address : 0) + argument->offset;
        } else if (argument->size < state->sizes[i]) {
            memcpy(words, argument->bytes, sizeof *words);
            words[1] = 0;
        } else {
            packed->parameters[i] = (void *)argument->bytes;
        }
    }
}

/* A stream runs its kernels in order, which honours every barrier. */
mrt_status cuda_stream_dispatch(mrt_device *device, void *stream, const mrt_dispatch *dispatches,
                                size_t count) {
    WITH_CONTEXT(device);
    for (const mrt_dispatch *dispatch = dispatches; dispatch < dispatches + count; dispatch++) {
        const uint32_t *groups = dispatch->groups, *threads = dispatch->threads;
        cuda_arguments packed;
        cuda_pack(dispatch, &packed);
        const CUresult result =
            cu.LaunchKernel(packed.function, groups[0], groups[1], groups[2], threads[0],
                            threads[1], threads[2], 0, stream, packed.parameters, NULL);
        if (result != CUDA_SUCCESS)
            return cuda_status(result, MRT_ERROR_EXECUTION, dispatch->pipeline->name);
    }
    return MRT_OK;
}
