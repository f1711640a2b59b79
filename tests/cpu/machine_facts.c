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
    mrt_device device;
    return mrt_cpu_describe(&device.info) ||
           printf("%u %llu %llu", device.info.cores,
                  (unsigned long long)device.info.max_buffer_bytes,
                  (unsigned long long)mrt_cpu_available(&device)) < 0;
}
