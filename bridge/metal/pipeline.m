/* Compiles shading-language source at run time, so that users need no Xcode. */
#include "internal.h"

#include <stdlib.h>
#include <string.h>

/* Two names below have successors only in SDKs or systems newer than the oldest supported. */
#pragma clang diagnostic ignored "-Wdeprecated-declarations"

enum { SIMD_WIDTH = 32 };

/* Fast math is on by default, and assumes that no value is infinite or NaN. */
static void turn_off_fast_math(MTLCompileOptions *options) {
    options.fastMathEnabled = NO;
#if MRT_SDK_15
    if ([options respondsToSelector:@selector(setMathFloatingPointFunctions:)]) {
        options.mathMode = MTLMathModeSafe;
        options.mathFloatingPointFunctions = MTLMathFloatingPointFunctionsPrecise;
    }
#endif
}

static NSString *string_of(const char *text, size_t limit) {
    char *ended = strndup(text, limit);
    NSString *string = nil;
    if (ended)
        string = [[NSString alloc] initWithCString:ended encoding:NSUTF8StringEncoding];
    free(ended);
    return string;
}

static mrt_status refuse(const mrt_pipeline *pipeline, const char *reason) {
    return mrt_backend_fail(MRT_ERROR_COMPILE, "%s: %s", pipeline->name, reason);
}

static void read_slots(metal_pipeline *state, NSArray<id<MTLBinding>> *bindings) {
    for (NSUInteger i = 0; i < bindings.count; i++) {
        id<MTLBinding> binding = [bindings objectAtIndex:i];
        if (binding.type != MTLBindingTypeBuffer || ![binding isArgument] || ![binding isUsed] ||
            binding.index >= MRT_MAX_ARGUMENTS)
            continue;
        id<MTLBufferBinding> buffer = (id<MTLBufferBinding>)binding;
        const size_t size = buffer.bufferDataSize, alignment = buffer.bufferAlignment;
        state->slots[binding.index] = (metal_slot){size, alignment < size ? alignment : size,
                                                   binding.access != MTLBindingAccessReadOnly};
        if (binding.index >= state->slot_count)
            state->slot_count = (uint32_t)binding.index + 1;
    }
}

static mrt_status link_function(mrt_pipeline *pipeline, id<MTLFunction> function) {
    if (!function)
        return refuse(pipeline, "the source has no kernel of this name");
    /* Metal aborts the process on either of these. */
    if (function.functionType != MTLFunctionTypeKernel)
        return refuse(pipeline, "the function is not a kernel");
    if (function.functionConstantsDictionary.count)
        return refuse(pipeline, "function constants are not supported; use a template or a macro");

    id<MTLDevice> gpu = metal_device_of(pipeline->device)->gpu;
    NSError *error = nil;
    MTLComputePipelineReflection *reflection = nil;
    const MTLPipelineOption details =
        MTLPipelineOptionArgumentInfo | MTLPipelineOptionBufferTypeInfo;
    id<MTLComputePipelineState> native = [gpu newComputePipelineStateWithFunction:function
                                                                          options:details
                                                                       reflection:&reflection
                                                                            error:&error];
    if (!native)
        return refuse(pipeline, metal_describe(error));
    if (native.threadExecutionWidth != SIMD_WIDTH)
        return refuse(pipeline, "this GPU's SIMD groups are not 32 threads wide, as Apple "
                                "silicon's are; use the CPU device");

    metal_pipeline *state = calloc(1, sizeof *state);
    if (!state)
        return mrt_backend_fail(MRT_ERROR_ALLOCATION, "out of host memory");
    state->native = native;
    read_slots(state, reflection.bindings);
    pipeline->max_threads = (uint32_t)native.maxTotalThreadsPerThreadgroup;
    pipeline->state = state;
    return MRT_OK;
}

mrt_status metal_pipeline_create(mrt_pipeline *pipeline, const void *code, size_t size) {
    @autoreleasepool {
        NSString *source = string_of(code, size);
        NSString *name = string_of(pipeline->name, strlen(pipeline->name));
        if (!source || !name)
            return refuse(pipeline, "the source and the kernel's name must be UTF-8");

        MTLCompileOptions *options = [[MTLCompileOptions alloc] init];
        /* The default follows the SDK that the executable was linked with, and Python's is old. */
        options.languageVersion = MTLLanguageVersion3_1;
        turn_off_fast_math(options);

        id<MTLDevice> gpu = metal_device_of(pipeline->device)->gpu;
        NSError *error = nil; /* also set for warnings, so the library is what tells */
        id<MTLLibrary> library = [gpu newLibraryWithSource:source options:options error:&error];
        if (!library)
            return refuse(pipeline, metal_describe(error));
        return link_function(pipeline, [library newFunctionWithName:name]);
    }
}

void metal_pipeline_release(mrt_pipeline *pipeline) {
    metal_pipeline *state = pipeline->state;
    @autoreleasepool {
        state->native = nil;
    }
    free(state);
}

/* Metal itself checks none of this unless its validation layer is on. The kernel would read what
 * an earlier dispatch had bound, or fault. */
mrt_status metal_dispatch_check(const mrt_dispatch *dispatch) {
    const char *name = dispatch->pipeline->name;
    const metal_pipeline *state = dispatch->pipeline->state;
    if (dispatch->argument_count < state->slot_count)
        return mrt_backend_fail(MRT_ERROR_ARGUMENT, "%s takes %u arguments, got %u", name,
                                state->slot_count, dispatch->argument_count);
    for (uint32_t i = 0; i < state->slot_count; i++) {
        const mrt_argument *argument = &dispatch->arguments[i];
        const metal_slot *slot = &state->slots[i];
        if (!argument->bytes && !argument->buffer)
            continue;
        const size_t offset = argument->bytes ? 0 : argument->offset;
        const size_t size = argument->bytes ? argument->size : argument->buffer->size - offset;
        if (size < slot->size)
            return mrt_backend_fail(MRT_ERROR_ARGUMENT,
                                    "%s: argument %u must have at least %zu bytes, got %zu", name,
                                    i, slot->size, size);
        if (slot->written && argument->bytes)
            return mrt_backend_fail(MRT_ERROR_ARGUMENT,
                                    "%s: argument %u is written, so it must be a buffer, got bytes",
                                    name, i);
        if (slot->alignment && offset % slot->alignment)
            return mrt_backend_fail(MRT_ERROR_ARGUMENT,
                                    "%s: argument %u must be aligned to %zu bytes, got offset %zu",
                                    name, i, slot->alignment, offset);
    }
    return MRT_OK;
}
