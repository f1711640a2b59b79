// Deals the tokens of a batch out to threadgroups, in runs that each lie within one sequence.
#pragma once

#include "common/common.h"
#include "common/sequence.h"
#include "params.h"

// Positions count from the sequence's start. The run computes first..last, and zeroes the outputs
// of zeros_before..0 and of last..zeros_after. Every sequence has exactly one run that `leads`.
struct Run {
    Sequence sequence;
    int first, last;
    int zeros_before, zeros_after;
    bool leads;
};

// A packed sequence i owns the runs from (begin >> shift) + i on, which is enough for its range. As
// `begin` is the largest offset so far, each offset rules out the sequences from some index on.
inline int run_owner(constant BatchParams &batch, const device int *offsets, int shift, int run,
                     int lane) {
    int after = batch.sequences;
    ROLLED for (int i = lane; i < batch.sequences; i += 32) {
        const int offset = clamped(offsets[long(i) * batch.offsets_step], 0, batch.tokens);
        after = min(after, max(i, run - (offset >> shift) + 1));
    }
    return max(simd_min(after) - 1, 0);
}

// This threadgroup's run. All the lanes of a SIMD group call it together.
inline Run run_at(constant BatchParams &batch, constant TokenRuns &runs, const device int *offsets,
                  const device int *lengths, const device int *slots, const device int *fresh,
                  const device int *keep, Place at) {
    const int id = int(at.group.x);
    const int lane = int(at.lane);
    int i = id;
    if (runs.per_sequence == 0)
        i = run_owner(batch, offsets, runs.shift, id, lane);
    else if (runs.per_sequence > 1)
        i = id / runs.per_sequence;

    Run run;
    run.sequence = sequence_at(batch, offsets, lengths, slots, fresh, keep, i, lane);
    const int start = run.sequence.start;
    const int index =
        id - (runs.per_sequence ? i * runs.per_sequence : (run.sequence.begin >> runs.shift) + i);
    const int room = run.sequence.end - start;
    run.leads = index == 0;
    run.first = min(index << runs.shift, room);
    run.zeros_before = run.leads ? run.sequence.begin - start : 0;
    run.zeros_after = run.first + min(1 << runs.shift, room - run.first);
    run.last = clamped(run.sequence.length, run.first, run.zeros_after);
    if (index == runs.per_sequence - 1)
        run.zeros_after = room;
    return run;
}

// The zeroed positions are numbered 0..zero_count.
inline int zero_count(Run run) {
    return run.zeros_after - run.last - run.zeros_before;
}

inline int zero_position(Run run, int index) {
    const int position = run.zeros_before + index;
    return position < 0 ? position : run.last + position;
}
