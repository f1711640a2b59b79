// The IORegistry, with one service: the GPU's driver. Its handles are objects, so a leak shows.
#include "standin.h"

#import <IOKit/IOKitLib.h>

#include <string.h>

enum { DRIVER = 7 };

const unsigned kIOMainPortDefault = 0;

@interface Service : NSObject
@end

@implementation Service
@end

static _Thread_local Service *handle;

@implementation NSNumber

- (unsigned int)unsignedIntValue {
    return (unsigned)(uintptr_t)held;
}

@end

CFMutableDictionaryRef IOServiceMatching(const char *name) {
    return (CFMutableDictionaryRef)objc_retain(string_with(name));
}

io_service_t IOServiceGetMatchingService(unsigned port, CFDictionaryRef matching) {
    RULE(port == kIOMainPortDefault, "unknown main port");
    const bool found =
        !strcmp(((NSString *)matching).UTF8String, "AGXAccelerator") && !standin.paravirtual;
    objc_release((id)matching);
    handle = found ? [Service alloc] : nil;
    return found ? DRIVER : 0;
}

CFTypeRef IORegistryEntryCreateCFProperty(io_object_t entry, CFStringRef key,
                                          CFAllocatorRef allocator, uint32_t options) {
    RULE(entry == DRIVER && handle && !allocator && !options, "a bad read of the IORegistry");
    if (strcmp(((NSString *)key).UTF8String, "gpu-core-count") || standin.cores < 0)
        return NULL;
    NSNumber *number = [NSNumber alloc];
    number->held = (void *)(uintptr_t)standin.cores;
    return number;
}

int IOObjectRelease(io_object_t object) {
    RULE(object == DRIVER && handle, "an IOKit object that is not held was released");
    objc_release(handle);
    handle = nil;
    return 0;
}
