/* The CPU as a device. A pipeline is a kernel built into the library, and a dispatch runs it before
 * returning. Nothing here changes after it is created, so any number of threads may dispatch. */
#include "runtime.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define HUGE_PAGE ((size_t)2 << 20)
#define KEPT_WORKSPACE ((size_t)64 << 20)

/* The build defines MRT_KERNELS from the files in kernels/, and builds each for every set. A
 * processor that has one of the sets has all those before it. */
#if defined(__x86_64__)
#define SETS(Y, name) Y(name, baseline) Y(name, avx2) Y(name, avx512)
#define USABLE_SETS (1 + mrt_cpu_avx_level())
#elif defined(__aarch64__)
#define SETS(Y, name) Y(name, baseline) Y(name, neon)
#define USABLE_SETS 2
#else
#define SETS(Y, name) Y(name, baseline)
#define USABLE_SETS 1
#endif

#define SET_NAME(name, set) #set,
#define DECLARE_BUILD(name, set) extern const mrt_cpu_kernel mrt_kernel_##name##_##set;
#define LIST_BUILD(name, set) &mrt_kernel_##name##_##set,
#define DECLARE(name) SETS(DECLARE_BUILD, name)
#define LIST(name) {#name, {SETS(LIST_BUILD, name)}},

MRT_KERNELS(DECLARE)

static const char *const sets[] = {SETS(SET_NAME, )};

static const struct {
    const char *name;
    const mrt_cpu_kernel *builds[sizeof sets / sizeof *sets];
} kernels[] = {MRT_KERNELS(LIST)};

/* The index of a set among the first `count`, or -1. */
static int find_set(const char *name, int count) {
    while (--count >= 0 && strcmp(sets[count], name) != 0) {
    }
    return count;
}

static mrt_status device_open(mrt_device *device, uint32_t index) {
    if (index != 0)
        return mrt_backend_fail(MRT_ERROR_NO_DEVICE, "the CPU is one device, so there is no cpu:%u",
                                index);
    const int usable = USABLE_SETS;
    const char *wanted = getenv("METALRT_ISA");
    wanted = wanted && *wanted ? wanted : sets[usable - 1];
    if (find_set(wanted, usable) < 0) {
        char choices[64] = "";
        for (int i = usable - 1; i >= 0; i--)
            strcat(strcat(choices, sets[i]), i ? " or " : "");
        return mrt_backend_fail(MRT_ERROR_ARGUMENT,
                                "METALRT_ISA must be %s on this processor, got '%s'", choices,
                                wanted);
    }
    snprintf(device->info.architecture, sizeof device->info.architecture, "%s", wanted);
    return mrt_cpu_describe(&device->info);
}

static void device_release(mrt_device *device) {
    (void)device;
}

static uint64_t device_workspace(const mrt_device *device) {
    (void)device;
    return mrt_cpu_workspace_bytes();
}

static mrt_status buffer_wrap(mrt_buffer *buffer, mrt_origin origin, void *memory) {
    (void)origin;
    buffer->contents = buffer->native = memory;
    buffer->address = (uintptr_t)memory;
    return MRT_OK;
}

static mrt_status allocate(size_t size, void **memory) {
#ifdef MADV_HUGEPAGE
    /* Kernels stream through large arrays, and would miss the TLB at every small page. */
    if (size >= HUGE_PAGE && posix_memalign(memory, HUGE_PAGE, size) == 0) {
        madvise(*memory, size & ~(HUGE_PAGE - 1), MADV_HUGEPAGE);
        return MRT_OK;
    }
#endif
    if (posix_memalign(memory, MRT_CPU_LINE, size) == 0)
        return MRT_OK;
    return mrt_backend_fail(MRT_ERROR_ALLOCATION, "out of memory for a buffer of %zu bytes", size);
}

static mrt_status buffer_create(mrt_buffer *buffer, mrt_storage storage) {
    void *memory;
    mrt_status status = allocate(buffer->size, &memory);
    if (status != MRT_OK) {
        mrt_cpu_workspace_trim(0);
        status = allocate(buffer->size, &memory);
    }
    if (status != MRT_OK)
        return status;
    buffer_wrap(buffer, MRT_HOST_POINTER, memory);
    if (storage == MRT_PRIVATE) /* so that code which works here also works on a GPU */
        buffer->contents = NULL;
    return MRT_OK;
}

static void buffer_release(mrt_buffer *buffer) {
    if (!buffer->borrowed)
        free(buffer->native);
}

static mrt_status pipeline_create(mrt_pipeline *pipeline, const void *code, size_t size) {
    (void)code, (void)size;
    const int set = find_set(pipeline->device->info.architecture, sizeof sets / sizeof *sets);
    for (size_t i = 0; i < sizeof kernels / sizeof *kernels; i++) {
        if (strcmp(kernels[i].name, pipeline->name) == 0) {
            const bool unusable = kernels[i].builds[set]->needs_dot && !mrt_cpu_has_dot();
            pipeline->state = (void *)kernels[i].builds[set - unusable];
            pipeline->max_threads = 1;
            return MRT_OK;
        }
    }
    return mrt_backend_fail(MRT_ERROR_COMPILE,
                            "the CPU runs only its built-in kernels, and none is called '%s'",
                            pipeline->name);
}

static mrt_status dispatch_check(const mrt_dispatch *dispatch) {
    const mrt_cpu_kernel *kernel = dispatch->pipeline->state;
    const mrt_argument *arguments = dispatch->arguments;
    const char *name = dispatch->pipeline->name;
    if (dispatch->argument_count != kernel->pointer_count + 1)
        return mrt_backend_fail(MRT_ERROR_ARGUMENT, "%s takes %u arguments, got %u", name,
                                kernel->pointer_count + 1, dispatch->argument_count);
    if (!arguments[0].bytes || arguments[0].size != kernel->params_size)
        return mrt_backend_fail(MRT_ERROR_ARGUMENT,
                                "%s: argument 0 must be its %zu bytes of parameters, got %zu", name,
                                kernel->params_size, arguments[0].bytes ? arguments[0].size : 0);
    return MRT_OK;
}

static void *pointer_of(const mrt_argument *argument) {
    if (argument->bytes)
        return (void *)argument->bytes;
    return (void *)(uintptr_t)((argument->buffer ? argument->buffer->address : 0) +
                               argument->offset);
}

static mrt_status run_one(const mrt_device *device, const mrt_dispatch *dispatch) {
    const mrt_cpu_kernel *kernel = dispatch->pipeline->state;
    void *pointers[MRT_MAX_ARGUMENTS];
    for (uint32_t i = 0; i < kernel->pointer_count; i++)
        pointers[i] = pointer_of(&dispatch->arguments[i + 1]);
    uint64_t aligned[MRT_MAX_BYTES / sizeof(uint64_t)];
    const void *params = dispatch->arguments[0].bytes;
    if ((uintptr_t)params % sizeof *aligned)
        params = memcpy(aligned, params, kernel->params_size);
    return kernel->run((int)device->info.cores, params, pointers);
}

/* Kernels start in the default floating-point mode, whatever the application has chosen. */
static mrt_status run(const mrt_device *device, const mrt_dispatch *dispatches, size_t count) {
    const uint32_t mode = mrt_fp_mode();
    if (mode != MRT_FP_IEEE)
        mrt_fp_set_mode(MRT_FP_IEEE);
    mrt_status status = MRT_OK;
    for (size_t i = 0; i < count && status == MRT_OK; i++)
        status = run_one(device, &dispatches[i]);
    if (mode != MRT_FP_IEEE)
        mrt_fp_set_mode(mode);
    mrt_cpu_workspace_trim(KEPT_WORKSPACE);
    return status;
}

static mrt_status dispatch(mrt_encoder *encoder, const mrt_dispatch *dispatches, size_t count) {
    return run(encoder->device, dispatches, count);
}

static mrt_status stream_dispatch(mrt_device *device, void *stream, const mrt_dispatch *dispatches,
                                  size_t count) {
    (void)stream;
    return run(device, dispatches, count);
}

static mrt_status graph_time(const mrt_graph *graph, double *seconds) {
    struct timespec start, end;
    /* macOS rounds CLOCK_MONOTONIC to microseconds, which is longer than a small kernel takes. */
    clock_gettime(CLOCK_MONOTONIC_RAW, &start);
    const mrt_status status = run(graph->device, graph->dispatches, graph->count);
    clock_gettime(CLOCK_MONOTONIC_RAW, &end);
    if (status == MRT_OK)
        *seconds = (double)(end.tv_sec - start.tv_sec) + (end.tv_nsec - start.tv_nsec) * 1e-9;
    return status;
}

const mrt_backend mrt_cpu_backend = {
    .device_open = device_open,
    .device_release = device_release,
    .device_workspace = device_workspace,
    .device_available = mrt_cpu_available,
    .buffer_create = buffer_create,
    .buffer_wrap = buffer_wrap,
    .buffer_release = buffer_release,
    .pipeline_create = pipeline_create,
    .dispatch_check = dispatch_check,
    .dispatch = dispatch,
    .graph_time = graph_time,
    .stream_dispatch = stream_dispatch,
};
