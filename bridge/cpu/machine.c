/* What the processor and the operating system offer. */
#define _GNU_SOURCE
#include "runtime.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef __APPLE__
#include <sys/sysctl.h>
#else
#include <sched.h>
#include <sys/auxv.h>
#endif
#ifdef __x86_64__
#include <cpuid.h>
#endif

int mrt_cpu_avx_level(void) {
#ifdef __x86_64__
    const unsigned basic = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C | bit_POPCNT;
    const unsigned avx2 = bit_AVX2 | bit_BMI | bit_BMI2;
    const unsigned avx512 = bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL;
    unsigned a, b, c, d, saved; /* the registers that the system saves */
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & basic) != basic)
        return 0;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || (b & avx2) != avx2 || (saved & 6) != 6)
        return 0;
    return (b & avx512) == avx512 && (saved & 0xe0) == 0xe0 ? 2 : 1;
#else
    return 0;
#endif
}

bool mrt_cpu_has_dot(void) {
#if defined(__x86_64__)
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (c & bit_AVX512VNNI);
#elif defined(__aarch64__) && !defined(__APPLE__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
    return true;
#endif
}

#ifdef __APPLE__
static void read_name(char *name, size_t size) {
    sysctlbyname("machdep.cpu.brand_string", name, &size, NULL, 0);
}

/* Performance cores only: an equal share on an efficiency core would finish long after the rest. */
static long usable_cores(void) {
    int cores = 0;
    size_t size = sizeof cores;
    if (sysctlbyname("hw.perflevel0.logicalcpu", &cores, &size, NULL, 0) == 0 && cores > 0)
        return cores;
    return sysconf(_SC_NPROCESSORS_ONLN);
}
#else
static void read_name(char *name, size_t size) {
    FILE *file = fopen("/proc/cpuinfo", "re");
    if (!file)
        return;
    char line[256], found[128];
    while (fgets(line, sizeof line, file)) {
        if (sscanf(line, "model name : %127[^\n]", found) == 1) {
            snprintf(name, size, "%s", found);
            break;
        }
    }
    fclose(file);
}

/* A container's limit on processor time, in cores; 0 if it has none. */
static long quota_cores(void) {
    FILE *file = fopen("/sys/fs/cgroup/cpu.max", "re");
    if (!file)
        return 0;
    long quota, period;
    const bool limited = fscanf(file, "%ld %ld", &quota, &period) == 2 && quota > 0 && period > 0;
    fclose(file);
    return limited ? (quota + period - 1) / period : 0;
}

static long usable_cores(void) {
    cpu_set_t allowed;
    const long cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                           ? CPU_COUNT(&allowed)
                           : sysconf(_SC_NPROCESSORS_ONLN);
    const long quota = quota_cores();
    return quota && quota < cores ? quota : cores;
}
#endif

static mrt_status count_threads(uint32_t *threads) {
    const char *wanted = getenv("METALRT_NUM_THREADS");
    if (!wanted || !*wanted) {
        const long cores = usable_cores();
        *threads = cores < 1 ? 1 : cores > MRT_CPU_MAX_THREADS ? MRT_CPU_MAX_THREADS : cores;
        return MRT_OK;
    }
    char *end;
    const long count = strtol(wanted, &end, 10);
    if (*end || count < 1 || count > MRT_CPU_MAX_THREADS)
        return mrt_backend_fail(MRT_ERROR_ARGUMENT,
                                "METALRT_NUM_THREADS must be a whole number in 1..%d, got '%s'",
                                MRT_CPU_MAX_THREADS, wanted);
    *threads = (uint32_t)count;
    return MRT_OK;
}

mrt_status mrt_cpu_describe(mrt_device_info *info) {
    strcpy(info->name, "CPU");
    read_name(info->name, sizeof info->name);
    info->memory_bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    /* The system would promise more, and then kill the process that used it. */
    info->max_buffer_bytes = info->memory_bytes;
    return count_threads(&info->cores);
}
