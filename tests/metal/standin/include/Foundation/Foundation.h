// The part of Foundation that the bridge uses. test_headers.py checks it against Apple's metal-cpp.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __APPLE__
#include <Availability.h>
#endif
#ifndef __MAC_OS_X_VERSION_MAX_ALLOWED
#define __MAC_OS_X_VERSION_MAX_ALLOWED 150000
#endif

#define nil ((void *)0)
#define YES true
#define NO false
#define NS_ENUM(type, name)                                                                        \
    enum name : type name;                                                                         \
    enum name : type
#define NS_RETURNS_INNER_POINTER __attribute__((objc_returns_inner_pointer))

typedef bool BOOL;
typedef long NSInteger;
typedef unsigned long NSUInteger;

typedef struct {
    NSUInteger location, length;
} NSRange;

static inline NSRange NSMakeRange(NSUInteger location, NSUInteger length) {
    return (NSRange){location, length};
}

typedef NS_ENUM(NSUInteger, NSStringEncoding) { NSUTF8StringEncoding = 4 };

@protocol NSObject
- (BOOL)respondsToSelector:(SEL)selector;
@end

__attribute__((objc_root_class))
@interface NSObject<NSObject> {
    Class isa;
  @public
    void *held; // the stand-in's state: GCC's runtime cannot add fields outside an @interface
}
+ (instancetype)alloc;
- (instancetype)init;
@end

@interface NSString : NSObject
@property(readonly) const char *UTF8String NS_RETURNS_INNER_POINTER;
- (instancetype)initWithCString:(const char *)text encoding:(NSStringEncoding)encoding;
@end

@interface NSNumber : NSObject
@property(readonly) unsigned int unsignedIntValue;
@end

@interface NSError : NSObject
@property(readonly) NSString *localizedDescription;
@end

@interface NSArray<ObjectType> : NSObject
@property(readonly) NSUInteger count;
- (ObjectType)objectAtIndex:(NSUInteger)index;
@end

@interface NSDictionary : NSObject
@property(readonly) NSUInteger count;
@end
