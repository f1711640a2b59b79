// Residency sets, which hold on to their allocations and are not thread-safe.
#include "standin.h"

#include <search.h>

@implementation MTLResidencySetDescriptor

- (instancetype)init {
    RULE(standin.macos >= 15, "macOS 14 has no MTLResidencySetDescriptor");
    return self;
}

@end

@interface ResidencySet : NSObject <MTLResidencySet> {
    void *members; // a search tree
    bool uncommitted;
}
@end

static int by_address(const void *a, const void *b) {
    return (a > b) - (a < b);
}

@implementation ResidencySet

- (void)requestResidency {
}

- (void)endResidency {
    RULE(!uncommitted, "a change to a residency set was never committed");
}

- (void)addAllocation:(id<MTLAllocation>)allocation {
    if (tfind(allocation, &members, by_address))
        return;
    tsearch(objc_retain(allocation), &members, by_address);
    standin.resident_bytes += ((Buffer *)allocation)->size;
    uncommitted = true;
}

- (void)removeAllocation:(id<MTLAllocation>)allocation {
    if (!RULE(tdelete(allocation, &members, by_address), "the buffer is not in the residency set"))
        return;
    RULE(standin.fills || standin.command_buffers,
         "a buffer stays wired, since the process has never used the GPU");
    standin.resident_bytes -= ((Buffer *)allocation)->size;
    objc_release(allocation);
    uncommitted = true;
}

- (void)commit {
    uncommitted = false;
}

- (void)dealloc {
    RULE(!members, "a device was released before its buffers");
}

@end

id<MTLResidencySet> new_residency_set(void) {
    return [ResidencySet alloc];
}
