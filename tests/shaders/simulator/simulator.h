// How a shader library that was built for the simulator is run. Open it with dlopen(RTLD_NOW |
// RTLD_LOCAL), and look up `simulator_library`. Any thread may call it; runs take turns.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { SIMULATOR_SLOTS = 31, SIMULATOR_MAX_THREADS = 1024 };

// A buffer argument, as the kernel declares it.
typedef struct {
    const char *name;
    uint32_t slot;
    uint32_t size;      // of one element, or of the struct that a reference names
    uint32_t alignment; // of the same
    bool written;       // `device`, and not const
} SimulatorArgument;

// What is bound to a slot. The kernel may touch [low, high) only; all null if nothing is bound.
typedef struct {
    void *pointer;
    const void *low;
    const void *high;
} SimulatorBinding;

typedef struct {
    SimulatorBinding bindings[SIMULATOR_SLOTS];
    uint32_t groups[3];
    uint32_t threads[3]; // per threadgroup
    bool reversed;       // run threadgroups, SIMD groups and lanes from last to first
} SimulatorDispatch;

typedef struct {
    const char *name;
    const SimulatorArgument *arguments;
    uint32_t argument_count;
    uint32_t max_threads; // max_total_threads_per_threadgroup, or SIMULATOR_MAX_THREADS
    uint32_t threadgroup_bytes;
    const void *program; // the simulator's own
} SimulatorKernel;

typedef struct {
    const SimulatorKernel *kernels;
    uint32_t kernel_count;
    // Runs a whole grid. At the first fault (an access out of bounds or misaligned, a race, a
    // divergent barrier) it stops, describes it in `fault`, and returns false.
    bool (*run)(const SimulatorKernel *kernel, const SimulatorDispatch *dispatch, char *fault,
                size_t fault_size);
} SimulatorLibrary;

const SimulatorLibrary *simulator_library(void);

#ifdef __cplusplus
}
#endif
