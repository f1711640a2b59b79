// Reference counting and autorelease pools, which see every leak and every use of a dead object.
#include "standin.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const char *class_getName(Class class);
size_t class_getInstanceSize(Class class);
BOOL class_respondsToSelector(Class class, SEL selector);

enum { CLASSES = 32, QUARANTINE = 4096, POOL_DEPTH = 4096 };

typedef struct {
    _Alignas(16) _Atomic long references;
} Header;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
    Class class;
    long live;
} census[CLASSES];
// Dead objects stay readable for a while, so that a late use is reported and does not crash.
static Header *quarantine[QUARANTINE];
static size_t deaths;

static _Thread_local struct {
    id *objects;
    size_t count, pools;
} autoreleased;

static Header *header_of(id object) {
    return (Header *)object - 1;
}

static Class class_of(id object) {
    return *(Class *)object;
}

static void count(Class class, long change) {
    size_t i = 0;
    while (census[i].class && census[i].class != class)
        i++;
    census[i].class = class;
    census[i].live += change;
}

void standin_live(char *text, size_t size) {
    pthread_mutex_lock(&lock);
    text[0] = 0;
    for (size_t i = 0; census[i].class; i++) {
        const size_t used = strlen(text);
        if (census[i].live)
            snprintf(text + used, size - used, "%s=%ld ", class_getName(census[i].class),
                     census[i].live);
    }
    pthread_mutex_unlock(&lock);
}

static bool alive(id object, const char *action) {
    return RULE(header_of(object)->references > 0, "%s of a dead %s", action,
                class_getName(class_of(object)));
}

id objc_retain(id object) {
    if (object && alive(object, "retain"))
        header_of(object)->references++;
    return object;
}

void objc_release(id object) {
    if (!object || !alive(object, "over-release") || --header_of(object)->references)
        return;
    [object dealloc];
    pthread_mutex_lock(&lock);
    count(class_of(object), -1);
    Header **grave = &quarantine[deaths++ % QUARANTINE];
    free(*grave);
    *grave = header_of(object);
    pthread_mutex_unlock(&lock);
}

void objc_storeStrong(void *place, id object) {
    id old = *(id *)place;
    *(id *)place = objc_retain(object);
    objc_release(old);
}

void *objc_autoreleasePoolPush(void) {
    if (!autoreleased.pools++)
        autoreleased.objects = malloc(POOL_DEPTH * sizeof(id));
    return (void *)autoreleased.count;
}

void objc_autoreleasePoolPop(void *mark) {
    while (autoreleased.count > (size_t)mark)
        objc_release(autoreleased.objects[--autoreleased.count]);
    if (!--autoreleased.pools)
        free(autoreleased.objects);
}

id objc_autorelease(id object) {
    if (object &&
        RULE(autoreleased.pools, "a %s was autoreleased with no pool, and leaks",
             class_getName(class_of(object))) &&
        RULE(autoreleased.count < POOL_DEPTH, "an autorelease pool is never drained"))
        autoreleased.objects[autoreleased.count++] = object;
    return object;
}

id objc_retainAutorelease(id object) {
    return objc_autorelease(objc_retain(object));
}

id objc_autoreleaseReturnValue(id object) {
    return objc_autorelease(object);
}

id objc_retainAutoreleasedReturnValue(id object) {
    return objc_retain(object);
}

// The bridge is compiled for the ObjFW runtime, the only one of GCC's family with ARC. Its modules
// differ from GCC's in their version and in one field at the end.
typedef struct {
    long version, size;
    const char *name;
    void *symbols;
} Module;

void __real___objc_exec_class(Module *module);

void __wrap___objc_exec_class(Module *module) {
    module->version = 8;
    module->size = sizeof *module;
    __real___objc_exec_class(module);
}

bool system_has(SEL selector) {
    const char *name = sel_getName(selector);
    return standin.macos >= 15 || !(strstr(name, "Residency") || strstr(name, "athMode") ||
                                    strstr(name, "athFloatingPointFunctions"));
}

@implementation NSObject

+ (instancetype)alloc {
    Header *header = calloc(1, sizeof *header + class_getInstanceSize(self));
    header->references = 1;
    *(Class *)(header + 1) = self;
    pthread_mutex_lock(&lock);
    count(self, 1);
    pthread_mutex_unlock(&lock);
    return (id)(header + 1);
}

- (instancetype)init {
    return self;
}

- (void)dealloc {
}

- (BOOL)respondsToSelector:(SEL)selector {
    return class_respondsToSelector(class_of(self), selector) && system_has(selector);
}

@end
