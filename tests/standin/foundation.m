// Strings, errors and collections.
#include "standin.h"

#include <stdlib.h>
#include <string.h>

// Checks the shape of each sequence, which is enough to tell text from other bytes.
static bool is_utf8(const unsigned char *bytes, size_t length) {
    int owed = 0;
    for (size_t i = 0; i < length; i++) {
        const int ones = __builtin_clz(~((unsigned)bytes[i] << 24));
        if ((ones == 1) != (owed > 0) || ones > 4)
            return false;
        owed = owed ? owed - 1 : ones ? ones - 1 : 0;
    }
    return !owed;
}

@implementation NSString

- (instancetype)initWithBytes:(const void *)bytes
                       length:(NSUInteger)length
                     encoding:(NSStringEncoding)encoding {
    if (!RULE(encoding == NSUTF8StringEncoding, "unknown encoding") || !is_utf8(bytes, length)) {
        objc_release(self);
        return nil;
    }
    held = strndup(bytes, length);
    return self;
}

- (const char *)UTF8String {
    return held;
}

- (void)dealloc {
    free(held);
}

@end

@implementation NSError

- (NSString *)localizedDescription {
    return held;
}

- (void)dealloc {
    objc_release(held);
}

@end

@implementation NSArray

- (NSUInteger)count {
    return held != NULL;
}

- (id)objectAtIndex:(NSUInteger)index {
    return RULE(index < self.count, "index %lu is past an array's end", index) ? held : nil;
}

- (void)dealloc {
    objc_release(held);
}

@end

@implementation NSDictionary

- (NSUInteger)count {
    return 0;
}

@end

static id holding(NSObject *object, void *held) {
    object->held = held;
    return object;
}

NSString *string_with(const char *text) {
    return objc_autorelease(holding([NSString alloc], strdup(text)));
}

NSError *error_with(const char *text) {
    return objc_autorelease(holding([NSError alloc], objc_retain(string_with(text))));
}

NSArray *new_array(id object) {
    return holding([NSArray alloc], objc_retain(object));
}
