// Strings, errors and collections.
#include "standin.h"

#include <stdlib.h>
#include <string.h>

// Checks the shape of each sequence, which is enough to tell text from other bytes.
static bool is_utf8(const char *text) {
    int owed = 0;
    for (; *text; text++) {
        const int ones = __builtin_clz(~((unsigned)*text << 24));
        if ((ones == 1) != (owed > 0) || ones > 4)
            return false;
        owed = owed ? owed - 1 : ones ? ones - 1 : 0;
    }
    return !owed;
}

@implementation NSString

- (instancetype)initWithCString:(const char *)text encoding:(NSStringEncoding)encoding {
    if (!RULE(encoding == NSUTF8StringEncoding, "unknown encoding") || !is_utf8(text)) {
        objc_release(self);
        return nil;
    }
    held = strdup(text);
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

// `held` is a list that ends in nil.
@implementation NSArray

- (NSUInteger)count {
    NSUInteger count = 0;
    while (((id *)held)[count])
        count++;
    return count;
}

- (id)objectAtIndex:(NSUInteger)index {
    if (!RULE(index < self.count, "index %lu is past an array's end", index))
        return nil;
    return ((id *)held)[index];
}

- (void)dealloc {
    for (id *object = held; *object; object++)
        objc_release(*object);
    free(held);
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

NSArray *new_array(const void *objects, size_t count) {
    id *list = calloc(count + 1, sizeof(id));
    for (size_t i = 0; i < count; i++)
        list[i] = objc_retain(((const id *)objects)[i]);
    return holding([NSArray alloc], list);
}
