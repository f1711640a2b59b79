// What the parts of the stand-in Metal share. It is written without ARC, on GCC's Objective-C
// runtime, and supplies the reference counting that the bridge's ARC code calls.
#pragma once

#import <Metal/Metal.h>

#include "simulator.h"

#define EXPORT __attribute__((visibility("default")))

enum { PAGE_BYTES = 16384 };

// What the tests can set and read by name: the personality with its defaults, then counters.
// __init__.py says what each means.
#define STANDIN_VALUES(X)                                                                          \
    X(macos, 15)                                                                                   \
    X(family, 7)                                                                                   \
    X(paravirtual, 0)                                                                              \
    X(cores, 32)                                                                                   \
    X(working_set, 12L << 30)                                                                      \
    X(max_threads, 1024)                                                                           \
    X(simd_width, 32)                                                                              \
    X(default_device, 1)                                                                           \
    X(listed_device, 1)                                                                            \
    X(fail_allocations, 0)                                                                         \
    X(refuse_shaders, 0)                                                                           \
    X(refuse_command_buffers, 0)                                                                   \
    X(fail_command_buffers, 0)                                                                     \
    X(stalled, 0)                                                                                  \
    X(command_buffers, 0)                                                                          \
    X(encoders, 0)                                                                                 \
    X(barriers, 0)                                                                                 \
    X(dispatches, 0)                                                                               \
    X(fills, 0)                                                                                    \
    X(bindings, 0)                                                                                 \
    X(unfinished, 0)                                                                               \
    X(resident_bytes, 0)

typedef struct {
#define X(name, value) _Atomic long name;
    STANDIN_VALUES(X)
#undef X
} Values;

extern Values standin;

// Records a breach of Metal's rules, for which a Mac would abort, hang or give a wrong result.
void violation(const char *format, ...) __attribute__((format(printf, 1, 2)));

// As `assert`, but it records a violation, and evaluates to the condition.
#define RULE(condition, ...) ((condition) ? true : (violation(__VA_ARGS__), false))

id objc_retain(id object);
EXPORT void objc_release(id object);
id objc_autorelease(id object);
void objc_storeStrong(void *place, id object);
void *objc_autoreleasePoolPush(void);
void objc_autoreleasePoolPop(void *mark);
const char *sel_getName(SEL selector);

@interface NSObject (Lifetime)
- (void)dealloc;
@end

// Both results are autoreleased.
NSString *string_with(const char *text);
NSError *error_with(const char *text);
NSArray *new_array(const void *objects, size_t count);

// Whether the macOS being played has this selector.
bool system_has(SEL selector);
#define REQUIRE_SELECTOR() RULE(system_has(_cmd), "macOS 14 has no %s", sel_getName(_cmd))

@interface Device : NSObject <MTLDevice> {
  @public
    uint64_t registry_id;
}
@end

@interface Buffer : NSObject <MTLBuffer> {
  @public
    Device *owner;
    char *memory;
    NSUInteger size;
    MTLStorageMode mode;
    bool borrowed;
}
@end

@interface Pipeline : NSObject <MTLComputePipelineState> {
  @public
    const SimulatorLibrary *library;
    const SimulatorKernel *kernel;
    NSUInteger max_threads;
}
@end

id<MTLLibrary> new_library(NSString *source, MTLCompileOptions *options, NSError **error);
Pipeline *new_pipeline(id<MTLFunction> function, NSError **error);
MTLComputePipelineReflection *reflection_of(const SimulatorKernel *kernel); // autoreleased
id<MTLResidencySet> new_residency_set(void);

@interface Queue : NSObject <MTLCommandQueue> {
  @public
    id residency;
    int depth;
    _Atomic int unfinished;
}
@end

@interface Fence : NSObject <MTLFence> {
  @public
    uint64_t updates; // by committed command buffers
}
@end

// One dispatch, holding its pipeline and buffers.
typedef struct Command {
    struct Command *next;
    bool after_barrier;
    Pipeline *pipeline;
    Buffer *buffers[SIMULATOR_SLOTS];
    SimulatorDispatch dispatch;
} Command;

@interface CommandBuffer : NSObject <MTLCommandBuffer> {
  @public
    Queue *queue;
    Command *commands;
    Fence *awaited, *updated;
    bool has_encoder, encoding, fills;
    long doomed;
    MTLCommandBufferHandler handler;
    _Atomic MTLCommandBufferStatus state;
    NSError *failure;
    double started, ended;
    CommandBuffer *later; // in the GPU's list
}
// Runs the commands and then the handler.
- (void)execute;
@end

id<MTLComputeCommandEncoder> new_encoder(CommandBuffer *work, MTLDispatchType type);

// The GPU retains a committed command buffer, and executes it as late as it can.
void gpu_commit(CommandBuffer *work);
void gpu_wait(CommandBuffer *work);
void gpu_wake(void);

// Waits until the GPU has let go of the command buffers that it has finished.
EXPORT void standin_settle(void);
// Lists the live objects, as "Buffer=2 Device=1 ".
EXPORT void standin_live(char *text, size_t size);
