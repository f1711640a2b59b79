// Strided runs of floats whose type is chosen at run time.
//
// Loading and converting are separate, so that a thread can start all its loads before it waits for
// the first. In a kernel that takes two microseconds, each such wait shows.
#pragma once

#include "common.h"

struct Strand {
    const device uchar *base;
    long start, step; // in bytes
    int dtype;
};

// The elements of an operand along one axis, from element `first` of the array.
inline Strand strand(const device uchar *base, constant Operand &operand, long first, int axis) {
    const int shift = operand.dtype == FLOAT32 ? 2 : 1;
    const Strand result = {base, first * (1 << shift), operand.stride[axis] * (1 << shift),
                           operand.dtype};
    return result;
}

inline uint bits_at(Strand run, long index) {
    const device uchar *at = run.base + (run.start + index * run.step);
    return run.dtype == FLOAT32 ? *(const device uint *)at : uint(*(const device ushort *)at);
}

inline float from_bits(uint bits, int dtype) {
    const float wide = as_type<float>(bits << (dtype == FLOAT32 ? 0 : 16));
    return dtype == FLOAT16 ? float(as_type<half>(ushort(bits))) : wide;
}

inline float value_at(Strand run, long index) {
    return from_bits(bits_at(run, index), run.dtype);
}
