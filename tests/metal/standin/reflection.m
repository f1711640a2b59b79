// What Metal tells of a kernel's arguments.
#include "standin.h"

// `held` is the SimulatorArgument, or null for the kernel's own threadgroup variables, which Metal
// lists too.
@interface Binding : NSObject <MTLBufferBinding>
@end

@implementation Binding

- (const SimulatorArgument *)argument {
    static const SimulatorArgument none;
    return RULE(held, "a threadgroup variable is not an MTLBufferBinding") ? held : &none;
}

- (MTLBindingType)type {
    return held ? MTLBindingTypeBuffer : MTLBindingTypeThreadgroupMemory;
}

- (NSUInteger)index {
    return held ? self.argument->slot : 0;
}

- (MTLBindingAccess)access {
    return self.argument->written ? MTLBindingAccessReadWrite : MTLBindingAccessReadOnly;
}

- (BOOL)isUsed {
    return YES;
}

- (BOOL)isArgument {
    return held != NULL;
}

- (NSUInteger)bufferAlignment {
    return self.argument->alignment;
}

- (NSUInteger)bufferDataSize {
    return self.argument->size;
}

@end

@implementation MTLComputePipelineReflection

- (NSArray<id<MTLBinding>> *)bindings {
    return held;
}

- (void)dealloc {
    objc_release(held);
}

@end

MTLComputePipelineReflection *reflection_of(const SimulatorKernel *kernel) {
    Binding *bindings[SIMULATOR_SLOTS + 1];
    const size_t count = kernel->argument_count + (kernel->threadgroup_bytes > 0);
    for (size_t i = 0; i < count; i++) {
        bindings[i] = objc_autorelease([Binding alloc]);
        bindings[i]->held = i < kernel->argument_count ? (void *)&kernel->arguments[i] : NULL;
    }
    MTLComputePipelineReflection *reflection = [MTLComputePipelineReflection alloc];
    reflection->held = new_array(bindings, count);
    return objc_autorelease(reflection);
}
