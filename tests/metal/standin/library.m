// Shader libraries. The simulator's tool chain turns source into a shared library.
#include "standin.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { THREADGROUP_BYTES = 32768, ANSWER_BYTES = 16384 };

// Answers with the library's path, or fails and answers with the log. The features are 1 for
// bfloat plus 2 for simdgroup_matrix.
typedef bool (*Compiler)(const char *source, long features, char *answer, size_t size);

// For a program that is not Python.
static bool run_compiler_command(const char *source, long features, char *answer, size_t size) {
    const char *program = getenv("METALRT_STANDIN_COMPILER");
    char *command;
    if (!RULE(program, "METALRT_STANDIN_COMPILER is not set"))
        return false;
    FILE *input = tmpfile();
    fputs(source, input);
    rewind(input);
    if (asprintf(&command, "%s %ld </dev/fd/%d", program, features, fileno(input)) < 0)
        abort();
    FILE *output = popen(command, "r");
    answer[fread(answer, 1, size - 1, output)] = 0;
    free(command);
    const bool compiled = pclose(output) == 0;
    fclose(input);
    return compiled;
}

static Compiler compiler = run_compiler_command;

EXPORT void standin_use_compiler(Compiler function) {
    compiler = function;
}

typedef struct {
    MTLLanguageVersion version;
    MTLMathMode mode;
    MTLMathFloatingPointFunctions functions;
} Options;

#define OPTIONS(object) ((Options *)(object)->held)

@implementation MTLCompileOptions

- (instancetype)init {
    held = calloc(1, sizeof(Options));
    self.fastMathEnabled = YES;
    return self;
}

- (MTLLanguageVersion)languageVersion {
    return OPTIONS(self)->version;
}

- (void)setLanguageVersion:(MTLLanguageVersion)version {
    OPTIONS(self)->version = version;
}

- (BOOL)fastMathEnabled {
    return OPTIONS(self)->mode != MTLMathModeSafe ||
           OPTIONS(self)->functions != MTLMathFloatingPointFunctionsPrecise;
}

- (void)setFastMathEnabled:(BOOL)fast {
    OPTIONS(self)->mode = fast ? MTLMathModeFast : MTLMathModeSafe;
    OPTIONS(self)->functions =
        fast ? MTLMathFloatingPointFunctionsFast : MTLMathFloatingPointFunctionsPrecise;
}

- (MTLMathMode)mathMode {
    REQUIRE_SELECTOR();
    return OPTIONS(self)->mode;
}

- (void)setMathMode:(MTLMathMode)mode {
    REQUIRE_SELECTOR();
    OPTIONS(self)->mode = mode;
}

- (MTLMathFloatingPointFunctions)mathFloatingPointFunctions {
    REQUIRE_SELECTOR();
    return OPTIONS(self)->functions;
}

- (void)setMathFloatingPointFunctions:(MTLMathFloatingPointFunctions)functions {
    REQUIRE_SELECTOR();
    OPTIONS(self)->functions = functions;
}

- (void)dealloc {
    free(held);
}

@end

@interface Function : NSObject <MTLFunction> {
  @public
    const SimulatorLibrary *library;
    const SimulatorKernel *kernel;
}
@end

@implementation Function

- (MTLFunctionType)functionType {
    return MTLFunctionTypeKernel;
}

- (NSDictionary *)functionConstantsDictionary {
    return objc_autorelease([NSDictionary alloc]);
}

@end

@interface Library : NSObject <MTLLibrary> {
  @public
    const SimulatorLibrary *library;
}
@end

@implementation Library

- (id<MTLFunction>)newFunctionWithName:(NSString *)name {
    for (uint32_t i = 0; i < library->kernel_count; i++) {
        if (strcmp(library->kernels[i].name, name.UTF8String))
            continue;
        Function *function = [Function alloc];
        function->library = library;
        function->kernel = &library->kernels[i];
        return function;
    }
    return nil;
}

@end

@implementation Pipeline

- (NSUInteger)maxTotalThreadsPerThreadgroup {
    return max_threads;
}

- (NSUInteger)threadExecutionWidth {
    return standin.simd_width;
}

@end

static id refusal(NSError **error, const char *log) {
    *error = error_with(log);
    return nil;
}

id<MTLLibrary> new_library(NSString *source, MTLCompileOptions *options, NSError **error) {
    RULE(options.languageVersion == MTLLanguageVersion3_1, "the language version is not 3.1");
    RULE(options && !options.fastMathEnabled, "fast math is on");
    if (standin.refuse_shaders)
        return refusal(error, "program_source:1:1: error: the stand-in refuses every shader");
    char answer[ANSWER_BYTES] = "";
    const long features = (standin.family >= 6) + 2 * (standin.family >= 7 || standin.paravirtual);
    if (!compiler(source.UTF8String, features, answer, sizeof answer))
        return refusal(error, answer);
    void *handle = dlopen(answer, RTLD_NOW | RTLD_LOCAL); // never closed
    if (!handle)
        return refusal(error, dlerror());
    Library *library = [Library alloc];
    library->library = ((typeof(simulator_library) *)dlsym(handle, "simulator_library"))();
    *error = error_with("Compilation succeeded with: a warning");
    return library;
}

Pipeline *new_pipeline(id<MTLFunction> object, NSError **error) {
    const Function *function = (Function *)object;
    if (!RULE(function, "a pipeline needs a function"))
        return refusal(error, "computeFunction must not be nil");
    const SimulatorKernel *kernel = function->kernel;
    if (kernel->threadgroup_bytes > THREADGROUP_BYTES) {
        char log[128];
        snprintf(log, sizeof log, "Threadgroup memory size (%u) exceeds the maximum (%d)",
                 kernel->threadgroup_bytes, THREADGROUP_BYTES);
        return refusal(error, log);
    }
    const uint32_t limit = (uint32_t)standin.max_threads;
    Pipeline *pipeline = [Pipeline alloc];
    pipeline->library = function->library;
    pipeline->kernel = kernel;
    pipeline->max_threads = kernel->max_threads < limit ? kernel->max_threads : limit;
    return pipeline;
}
