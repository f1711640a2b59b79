// Parameter structs are read by the shaders, by the CPU kernels and by Python, for which
// scripts/kernels types them. Their fields are fixed-width integers, float, other such structs, or
// arrays of these.
#pragma once

enum Dtype { FLOAT32, FLOAT16, BFLOAT16, INT32, UINT32, UINT16, UINT8, INT8, INT64 };

constexpr int float_size(int dtype) {
    return dtype == FLOAT32 ? 4 : 2;
}

// The layout of an array of up to four axes. All zero for an argument that was not given.
struct Operand {
    int64_t stride[4]; // in elements, first axis first; 0 along an axis of length 1
    int32_t dtype;
    int16_t present;
    int16_t aligned; // the last axis has unit stride, and every row starts on a 16-byte boundary
};
