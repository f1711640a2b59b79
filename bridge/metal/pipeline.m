/* Compiles shading-language source at run time, so that users need no Xcode. */
#include "internal.h"

#include <string.h>

enum { SIMD_WIDTH = 32 };

/* Fast math is on by default, and assumes that no value is infinite or NaN. */
static void turn_off_fast_math(MTLCompileOptions *options) {
#if MRT_SDK_15
    if ([options respondsToSelector:@selector(setMathMode:)]) {
        options.mathMode = MTLMathModeSafe;
        options.mathFloatingPointFunctions = MTLMathFloatingPointFunctionsPrecise;
        return;
    }
#endif
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wdeprecated-declarations"
    options.fastMathEnabled = NO;
#pragma clang diagnostic pop
}

static NSString *string_of(const char *text, size_t limit) {
    return [[NSString alloc] initWithBytes:text
                                    length:strnlen(text, limit)
                                  encoding:NSUTF8StringEncoding];
}

static mrt_status refuse(const mrt_pipeline *pipeline, const char *reason) {
    return mrt_backend_fail(MRT_ERROR_COMPILE, "%s: %s", pipeline->name, reason);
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
    id<MTLComputePipelineState> state = [gpu newComputePipelineStateWithFunction:function
                                                                           error:&error];
    if (!state)
        return refuse(pipeline, metal_describe(error));
    if (state.threadExecutionWidth != SIMD_WIDTH)
        return refuse(pipeline, "this GPU's SIMD groups are not 32 threads wide, as Apple "
                                "silicon's are; use the CPU device");
    pipeline->max_threads = (uint32_t)state.maxTotalThreadsPerThreadgroup;
    pipeline->state = (__bridge_retained void *)state;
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
    @autoreleasepool {
        (void)(__bridge_transfer id)pipeline->state;
    }
}
