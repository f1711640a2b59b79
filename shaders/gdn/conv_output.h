// Stores the convolution's outputs. Rounding to bfloat16 by shifts would be a third of its work, so
// this takes the tile header's conversion, which is one instruction where the GPU has it.
#pragma once

#include "common/common.h"
#include "common/strided_floats.h"
#include "common/tile.h"
#include "params.h"

template <int Out>
inline void store_output(device uchar *y, long at, float sum) {
    if (Out == BFLOAT16)
        ((device ushort *)y)[at] = ushort(rounded_pair(bf16(0), sum, 0.0f));
    else
        store_any(y, Out, at, sum);
}

// Those of `count` neighbouring channels, from element `at` of y.
template <int Out>
inline void store_outputs(constant ConvParams &p, device uchar *y, long at, float4 sums,
                          int count) {
    if (Out == BFLOAT16)
        *(device uint2 *)((device ushort *)y + at) =
            uint2(rounded_pair(bf16(0), sums.x, sums.y), rounded_pair(bf16(0), sums.z, sums.w));
    else
        store_quad<Out>(y, p.y.dtype, at, p.y.stride[2], sums, count);
}
