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

/* The kernel's own estimate, which `memory_pressure` prints as the free percentage. */
uint64_t mrt_cpu_available(const mrt_device *device) {
    int percent = 100;
    size_t size = sizeof percent;
    sysctlbyname("kern.memorystatus_level", &percent, &size, NULL, 0);
    return device->info.memory_bytes / 100 * (uint64_t)percent;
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

/* The number on the line of a file that matches `format`, or `absent`. */
static uint64_t read_number(const char *folder, const char *name, const char *format,
                            uint64_t absent) {
    char line[256], path[3 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    while (file && fgets(line, sizeof line, file))
        sscanf(line, format, &absent);
    if (file)
        fclose(file);
    return absent;
}

/* The least value of `measure`, over the folders from the process's control group to the root. */
static uint64_t least_in_groups(uint64_t (*measure)(const char *folder)) {
    char line[PATH_MAX], folder[2 * PATH_MAX] = "/sys/fs/cgroup";
    char *const group = folder + strlen(folder);
    FILE *file = fopen("/proc/self/cgroup", "re");
    while (file && fgets(line, sizeof line, file))
        sscanf(line, "0::%[^\n]", group);
    if (file)
        fclose(file);
    for (uint64_t least = UINT64_MAX;;) {
        const uint64_t value = measure(folder);
        least = value < least ? value : least;
        char *last = strrchr(group, '/');
        if (!last)
            return least;
        *last = 0;
    }
}

/* The file holds "max" or a time, and then the period in which that time may be used. */
static uint64_t group_cores(const char *folder) {
    const uint64_t time = read_number(folder, "cpu.max", "%" SCNu64, 0);
    const uint64_t period = read_number(folder, "cpu.max", "%*s %" SCNu64, 0);
    return time && period ? (time - 1) / period + 1 : UINT64_MAX;
}

static uint64_t group_memory(const char *folder) {
    return read_number(folder, "memory.max", "%" SCNu64, UINT64_MAX);
}

/* A group is charged for its cache of files, which the kernel gives up when memory is needed. */
static uint64_t group_room(const char *folder) {
    const uint64_t charged = read_number(folder, "memory.current", "%" SCNu64, 0);
    const uint64_t cache = read_number(folder, "memory.stat", "active_file %" SCNu64, 0) +
                           read_number(folder, "memory.stat", "inactive_file %" SCNu64, 0);
    const uint64_t limit = group_memory(folder), used = charged > cache ? charged - cache : 0;
    return limit > used ? limit - used : 0;
}

static uint64_t memory_limit(void) {
    return least_in_groups(group_memory);
}

uint64_t mrt_cpu_available(const mrt_device *device) {
    const uint64_t all = device->info.memory_bytes / 1024, room = least_in_groups(group_room);
    const uint64_t system = 1024 * read_number("/proc", "meminfo", "MemAvailable: %" SCNu64, all);
    return room < system ? room : system;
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
    const uint64_t quota = least_in_groups(group_cores);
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
