// A call's Batch, as the CPU kernels read it.
#pragma once

#include "common/batch.h"
#include "grid.h"

#include "common/sequence.h"

class Sequences {
  public:
    Sequences(const BatchParams &batch, const int *offsets, const int *lengths, const int *slots,
              const int *fresh, const int *keep)
        : batch(batch), offsets(offsets), lengths(lengths), slots(slots), fresh(fresh), keep(keep) {
    }

    size_t workspace_bytes() const {
        return batch.offsets_step < 0 ? 0 : (size_t(batch.sequences) + 1) * sizeof(int);
    }

    // Puts the offsets in order once, so that finding a sequence needs no search of earlier ones.
    void prepare(void *workspace) {
        if (batch.offsets_step < 0)
            return;
        int *ordered = static_cast<int *>(workspace), offset = 0;
        for (int64_t i = 0; i <= batch.sequences; ++i)
            ordered[i] = offset = clamped(offsets[i * batch.offsets_step], offset, batch.tokens);
        offsets = ordered;
        batch.offsets_step = 1;
    }

    Sequence operator[](int64_t i) const {
        return sequence_at(batch, offsets, lengths, slots, fresh, keep, int(i), int(i));
    }

    // A bound on the tokens that the call touches, where a state costs as much as one.
    double tokens() const {
        const double rows = batch.offsets_step < 0 ? batch.sequences : 1;
        return max(rows * batch.tokens, double(batch.sequences));
    }

  private:
    BatchParams batch;
    const int *offsets, *lengths, *slots, *fresh, *keep;
};

// Zeroes the outputs in a sequence's range that it does not compute. Row 0 is the token at 0.
inline void zero_unused(const Sequence &sequence, const Grid &outputs, int64_t columns) {
    const int stop = sequence.start + sequence.length;
    if (sequence.begin < sequence.start)
        zero_rows(outputs.at(sequence.begin, 0), sequence.start - sequence.begin, columns);
    if (stop < sequence.end)
        zero_rows(outputs.at(stop, 0), sequence.end - stop, columns);
}
