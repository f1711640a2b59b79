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
#include <dlfcn.h>
#include <inttypes.h>
#include <limits.h>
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

static bool read_level(int level, const char *field, void *value, size_t size) {
    char name[64];
    snprintf(name, sizeof name, "hw.perflevel%d.%s", level, field);
    return sysctlbyname(name, value, &size, NULL, 0) == 0;
}

/* An equal share on an efficiency core would finish long after the rest. A chip may have two other
 * kinds, as the M5 Max has (JuliaLang/julia#62891). */
static long usable_cores(void) {
    long total = 0;
    for (int level = 0, cores; read_level(level, "logicalcpu", &cores, sizeof cores); level++) {
        char kind[64] = "";
        read_level(level, "name", kind, sizeof kind - 1);
        total += strcmp(kind, "Efficiency") ? cores : 0;
    }
    return total > 0 ? total : sysconf(_SC_NPROCESSORS_ONLN);
}

static uint64_t memory_limit(void) {
    return UINT64_MAX;
}

void mrt_cpu_place_workers(pthread_attr_t *attributes) {
    /* macOS has no affinity: the class of service asks for performance cores. */
    pthread_attr_set_qos_class_np(attributes, QOS_CLASS_USER_INITIATED, 0);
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

/* The least limit in the files of this name, from the process's control group up to the root. A
 * file holds "max", an amount, or an amount and the period to divide it by. */
static uint64_t group_limit(const char *name) {
    char line[PATH_MAX], group[PATH_MAX] = "", path[2 * PATH_MAX];
    FILE *file = fopen("/proc/self/cgroup", "re");
    while (file && fgets(line, sizeof line, file))
        sscanf(line, "0::%[^\n]", group);
    if (file)
        fclose(file);
    for (uint64_t least = UINT64_MAX;;) {
        snprintf(path, sizeof path, "/sys/fs/cgroup%s/%s", group, name);
        if ((file = fopen(path, "re"))) {
            uint64_t amount, period = 1;
            if (fscanf(file, "%" SCNu64 " %" SCNu64, &amount, &period) > 0 && amount && period &&
                (amount - 1) / period < least)
                least = (amount - 1) / period + 1;
            fclose(file);
        }
        char *last = strrchr(group, '/');
        if (!last)
            return least;
        *last = 0;
    }
}

static uint64_t memory_limit(void) {
    return group_limit("memory.max");
}

/* An OpenMP library that is told to bind its threads, such as PyTorch's, pins the thread that loads
 * it to one core. Its places are then the cores that the process was given. */
static void add_openmp_places(cpu_set_t *cores) {
    if (!getenv("OMP_PROC_BIND") && !getenv("OMP_PLACES") && !getenv("GOMP_CPU_AFFINITY"))
        return;
    int (*count_places)(void) = dlsym(RTLD_DEFAULT, "omp_get_num_places");
    int (*count_cores)(int) = dlsym(RTLD_DEFAULT, "omp_get_place_num_procs");
    void (*list_cores)(int, int *) = dlsym(RTLD_DEFAULT, "omp_get_place_proc_ids");
    for (int place = count_places && count_cores && list_cores ? count_places() : 0; place--;) {
        int ids[CPU_SETSIZE], count = count_cores(place);
        if (count > CPU_SETSIZE)
            continue;
        for (list_cores(place, ids); count--;)
            CPU_SET(ids[count], cores);
    }
}

static bool allowed_cores(cpu_set_t *cores) {
    if (sched_getaffinity(0, sizeof *cores, cores))
        return false;
    add_openmp_places(cores);
    return true;
}

static long usable_cores(void) {
    cpu_set_t allowed;
    const long cores =
        allowed_cores(&allowed) ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN);
    const uint64_t quota = group_limit("cpu.max");
    return quota < (uint64_t)cores ? (long)quota : cores;
}

void mrt_cpu_place_workers(pthread_attr_t *attributes) {
    cpu_set_t own, allowed;
    if (!sched_getaffinity(0, sizeof own, &own) && allowed_cores(&allowed) &&
        !CPU_EQUAL(&own, &allowed))
        pthread_attr_setaffinity_np(attributes, sizeof allowed, &allowed);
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
    const uint64_t installed = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    const uint64_t limit = memory_limit();
    info->memory_bytes = limit < installed ? limit : installed;
    /* The system would promise more, and then kill the process that used it. */
    info->max_buffer_bytes = info->memory_bytes;
    return count_threads(&info->cores);
}
