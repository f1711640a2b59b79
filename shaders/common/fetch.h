// `load_any` in two halves. A thread stalls at the first use of a load, so a kernel that reads many
// small operands fetches them all before it decodes any, and waits for memory only once.
#pragma once

#include "common.h"

// An element's bits, or those of 0 if it is not `wanted`.
inline uint fetch_any(bool wanted, const device uchar *base, int dtype, long index) {
    uint bits = 0;
    if (wanted && dtype == FLOAT32)
        bits = ((const device uint *)base)[index];
    if (wanted && dtype != FLOAT32)
        bits = ((const device ushort *)base)[index];
    return bits;
}

inline float decode(uint bits, int dtype) {
    const float wide = as_type<float>(dtype == FLOAT32 ? bits : bits << 16);
    return dtype == FLOAT16 ? float(as_type<half>(ushort(bits))) : wide;
}
