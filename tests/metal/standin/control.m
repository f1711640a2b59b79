// What the tests call: the personality, the counters and the record of violations.
#include "standin.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { EXIT_VIOLATION = 70 };

Values standin = {
#define X(name, value) .name = value,
    STANDIN_VALUES(X)
#undef X
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char violations[8192];

// A forked child reads the record when it exits, so it must not inherit a held lock.
static void start_afresh(void) {
    pthread_mutex_init(&lock, NULL);
    violations[0] = 0;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, start_afresh);
}

static _Atomic long *value_named(const char *wanted) {
#define X(name, value)                                                                             \
    if (!strcmp(wanted, #name))                                                                    \
        return &standin.name;
    STANDIN_VALUES(X)
#undef X
    abort();
}

EXPORT long standin_get(const char *name) {
    return *value_named(name);
}

EXPORT void standin_set(const char *name, long value) {
    *value_named(name) = value;
    gpu_wake();
}

void violation(const char *format, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "stand-in Metal: %s\n", text);
    pthread_mutex_lock(&lock);
    const size_t used = strlen(violations);
    snprintf(violations + used, sizeof violations - used, "%s\n", text);
    pthread_mutex_unlock(&lock);
}

// Moves the violations since the last call into `text`, one a line.
EXPORT void standin_take_violations(char *text, size_t size) {
    pthread_mutex_lock(&lock);
    snprintf(text, size, "%s", violations);
    violations[0] = 0;
    pthread_mutex_unlock(&lock);
}

// Python need not free everything when it exits, so only a program that asks is checked for leaks.
__attribute__((destructor)) static void fail_at_exit(void) {
    char text[1024];
    if (getenv("METALRT_STANDIN_NO_LEAKS")) {
        standin_settle();
        standin_live(text, sizeof text);
        RULE(!text[0], "leaked: %s", text);
    }
    standin_take_violations(text, sizeof text);
    if (text[0]) {
        fflush(NULL);
        _exit(EXIT_VIOLATION);
    }
}

int __wrap_getpagesize(void) {
    return PAGE_BYTES;
}
