// The part of IOKit that the bridge uses, with the Core Foundation types that it needs.
#pragma once

#include <stdint.h>

typedef const void *CFTypeRef;
typedef const struct __CFAllocator *CFAllocatorRef;
typedef const struct __CFString *CFStringRef;
typedef const struct __CFDictionary *CFDictionaryRef;
typedef struct __CFDictionary *CFMutableDictionaryRef;

typedef unsigned io_object_t;
typedef io_object_t io_service_t;

extern const unsigned kIOMainPortDefault;

CFMutableDictionaryRef IOServiceMatching(const char *name);
// It releases `matching`.
io_service_t IOServiceGetMatchingService(unsigned mainPort, CFDictionaryRef matching);
CFTypeRef IORegistryEntryCreateCFProperty(io_object_t entry, CFStringRef key,
                                          CFAllocatorRef allocator, uint32_t options);
int IOObjectRelease(io_object_t object);
