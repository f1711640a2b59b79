// What the compiler gets for each kernel and instruction set. The kernel, with all that it
// includes, goes in the unnamed namespace: the linker keeps one copy of any other inline function,
// perhaps the AVX-512 one.
#include "cpu/kernel.h"

// Metal's address spaces, for the headers that kernels share with the shaders.
#define device
#define constant const

namespace {
#include MRT_SOURCE
}

extern "C" constexpr mrt_cpu_kernel MRT_SYMBOL = Signature<decltype(run)>::kernel<run>();
