// The one rule that turns a Batch into sequences. Shaders include it after common.h, and CPU
// kernels on its own. Whatever the arrays hold, every position that it gives is in bounds.
#pragma once

#include "batch.h"

// The ranges begin..end of all the sequences cover each token exactly once. Within its range, a
// sequence's outputs are computed for start..start + length, and are zero before and after.
struct Sequence {
    int row;   // along B
    int begin; // begin <= start <= start + length <= end, along T
    int start;
    int end;
    int length; // 0 for padding
    int kept;   // the tokens that advance the states; at most `length`
    int slot;   // -1 for padding
    bool fresh; // it starts from zero, and its slot must not be read
};

inline int clamped(int value, int low, int high) {
    return value < low ? low : value > high ? high : value;
}

// Whether the output state's slot is to be written: `kept` may be 0, and it still needs zeroing or
// copying.
inline bool writes_state(Sequence sequence, bool in_place) {
    return sequence.slot >= 0 && (sequence.kept > 0 || sequence.fresh || !in_place);
}

inline int key_head_of(int value_head, int key_heads, int value_heads, bool tiled) {
    return tiled ? value_head % key_heads : value_head / (value_heads / key_heads);
}

// Sequence i. An offset below an earlier one is raised to it, so sequences never overlap. In a
// shader all 32 lanes call this together, with one i, and share that search; the CPU passes lane 0.
inline Sequence sequence_at(constant BatchParams &batch, const device int *offsets,
                            const device int *lengths, const device int *slots,
                            const device int *fresh, const device int *keep, int i, int lane) {
    Sequence sequence = {i, 0, 0, batch.tokens, batch.tokens, 0, i, batch.all_fresh != 0};
    const int steps = batch.offsets_step & batch.lengths_step & batch.slots_step;
    if ((steps & batch.fresh_step & batch.keep_step) < 0 && i < batch.pool) {
        sequence.kept = batch.tokens; // whole rows, which a decode step should not wait to learn
        return sequence;
    }
    if (batch.offsets_step >= 0) {
        int start = 0;
#ifdef KERNEL
        ROLLED for (int earlier = lane; earlier <= i; earlier += 32) start =
            max(start, offsets[long(earlier) * batch.offsets_step]);
        start = min(simd_max(start), batch.tokens);
#else
        for (long earlier = lane; earlier <= i; ++earlier)
            start = clamped(offsets[earlier * batch.offsets_step], start, batch.tokens);
#endif
        const int stop = clamped(offsets[long(i + 1) * batch.offsets_step], start, batch.tokens);
        sequence.row = 0;
        sequence.begin = i == 0 ? 0 : start;
        sequence.start = start;
        sequence.end = i == batch.sequences - 1 ? batch.tokens : stop;
        sequence.length = stop - start;
    }
    sequence.length = clamped(sequence.length, 0, batch.max_tokens);
    if (batch.lengths_step >= 0)
        sequence.length = clamped(lengths[long(i) * batch.lengths_step], batch.skipped,
                                  batch.skipped + sequence.length) -
                          batch.skipped;
    if (batch.slots_step >= 0)
        sequence.slot = slots[long(i) * batch.slots_step];
    if (batch.fresh_step >= 0 && fresh[long(i) * batch.fresh_step] != 0)
        sequence.fresh = true;
    if (sequence.slot < 0 || sequence.slot >= batch.pool) {
        sequence.slot = -1;
        sequence.length = 0;
    }
    sequence.kept = sequence.length;
    if (batch.keep_step >= 0)
        sequence.kept = clamped(keep[long(i) * batch.keep_step], 0, sequence.length);
    return sequence;
}
