#pragma once

// The stride of a one-dimensional int32 array, in elements, or -1 if it was not given.
typedef int32_t ArrayStep;

// How sequences share a call. sequence.h gives the rule that kernels read it by.
struct BatchParams {
    ArrayStep offsets_step, lengths_step, slots_step, fresh_step, keep_step;
    int32_t sequences;
    int32_t tokens;     // T, the length of the token axis
    int32_t max_tokens; // no sequence is longer; at most T
    int32_t pool;       // slots in the states
    int32_t all_fresh;  // there is no input state
    int32_t skipped;    // tokens that `lengths` counts, but earlier passes have taken
};
