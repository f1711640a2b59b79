// Prefetches rows that lie too far apart for the processor to foresee.
#pragma once

#include "grid.h"

// A queue of rows. Fetching them a few at a time, between pieces of arithmetic, hides their
// latency; fetching them all at once would only move the wait.
class Lookahead {
  public:
    // The grid has a unit stride along its columns.
    MRT_INLINE void add(const Grid &grid, int rows, int64_t columns) {
        const int size = float_size(grid.dtype);
        if (rows > 0 && count < CAPACITY)
            spans[count++] = {uintptr_t(grid.data), grid.row * size, columns * size, rows};
    }

    MRT_INLINE void fetch_row() {
        if (count == 0)
            return;
        Span &span = spans[count - 1];
        for (uintptr_t at = span.start & ~uintptr_t(63); at < span.start + span.bytes; at += 64)
            prefetch(at);
        span.start += span.step;
        count -= --span.rows == 0;
    }

    void fetch_all() {
        while (count > 0)
            fetch_row();
    }

  private:
    static constexpr int CAPACITY = 8;

    struct Span {
        uintptr_t start;
        int64_t step, bytes;
        int rows;
    } spans[CAPACITY];
    int count = 0;
};
