// What a shader library hands to the runtime, beyond simulator.h. It includes no system header.
#pragma once

namespace simulator {

// The values of the position attributes.
struct Position {
    unsigned thread_position_in_grid[3];
    unsigned thread_position_in_threadgroup[3];
    unsigned threadgroup_position_in_grid[3];
    unsigned threads_per_grid[3];
    unsigned threads_per_threadgroup[3];
    unsigned threadgroups_per_grid[3];
    unsigned thread_index_in_threadgroup[1];
    unsigned thread_index_in_simdgroup[1];
    unsigned simdgroup_index_in_threadgroup[1];
    unsigned simdgroups_per_threadgroup[1];
    unsigned threads_per_simdgroup[1];
};

struct Variable {
    void *address;
    unsigned long size;
    Variable *next;
};

struct Program {
    void (*entry)(void *const *slots, const Position &at);
    Variable *threadgroup_variables;
    const char *constants_low; // the part of the library that holds its constants
    const char *constants_high;
    bool needs_all_lanes; // at SIMD-group functions, as the shipped kernels do on CUDA
};

} // namespace simulator
