/* Prints the cores and the memory that machine.c finds, with its files taken from one folder. */
#include "cpu/runtime.h"

#include <stdio.h>

FILE *__real_fopen(const char *path, const char *mode);

FILE *__wrap_fopen(const char *path, const char *mode) {
    return __real_fopen(path + 1, mode);
}

mrt_status mrt_backend_fail(mrt_status status, const char *format, ...) {
    return status;
}

int main(void) {
    mrt_device_info info;
    return mrt_cpu_describe(&info) ||
           printf("%u %llu", info.cores, (unsigned long long)info.max_buffer_bytes) < 0;
}
