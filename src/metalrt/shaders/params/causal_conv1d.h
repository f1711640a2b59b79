#pragma once

#include "batch.h"
#include "operand.h"

// Pointers: x, weight, bias, state, state_out, offsets, lengths, slots, fresh, keep, y.
struct ConvParams {
    BatchParams batch;
    int32_t channels;
    int32_t width;   // W >= 1
    int32_t history; // S >= W - 1, the inputs that a state holds; 0 without a state
    int32_t silu;
    int32_t in_place; // state_out is state
    int32_t outputs;  // otherwise y is absent
    // [B, T, C], each with a unit stride along T or C. y has x's dtype, except inside the layer.
    Operand x, y;
    Operand weight; // [C, W], any float type
    Operand bias;   // [C], any float type; may be absent
    // [pool, C, S], both of x's dtype or both float32, with any strides. Both present, or neither.
    Operand state, state_out;
};
