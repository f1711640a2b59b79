// What the parts of the runtime share. One dispatch runs at a time, so all state is global.
#pragma once

#include "../include/intrinsics.h"
#include "../include/program.h"
#include "../simulator.h"

namespace simulator {

constexpr unsigned SIMD_WIDTH = 32;

enum class State : uint8_t { Ready, AtCollective, AtSimdBarrier, AtGroupBarrier, Finished };

struct Thread {
    void *stack_pointer;
    uintptr_t stack_top;
    Thread *successor; // the lane that runs when this one blocks; null for the last
    uint16_t index;    // in the threadgroup
    State state;
    bool orders_memory; // of the group barrier that it waits at
    Request request;    // for a barrier, only its line
    unsigned word;      // its operand, and then its result
    unsigned source_lane;
    Fragment a, b, c;
};

#pragma GCC visibility push(hidden)

// scheduler.cpp
extern Thread *current;
// Abandons the dispatch. `code` is the shader's instruction at fault, if that is known.
[[noreturn]] void fail(const void *code, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

// collectives.cpp
unsigned combine(Operation operation, Number number, unsigned a, unsigned b);
// Gives their results to the lanes of a SIMD group that are set in `live`.
void resolve(Thread *lanes, uint32_t live);

// memory.cpp
void map_memory(const SimulatorKernel &kernel, const SimulatorDispatch &dispatch);
void allow_reads(const void *low, size_t size);
void clear_threadgroup_memory();
void order_threadgroup();
void order_simd_group(unsigned simd);

#pragma GCC visibility pop

} // namespace simulator
