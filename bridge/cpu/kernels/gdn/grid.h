// Moves rectangles between arrays of any float type and strides, and rows of floats.
#pragma once

// A two-dimensional view. Strides are in elements. Its arithmetic is always inlined: copying a Grid
// that has just been built in memory stalls until every earlier store is done.
struct Grid {
    char *data;
    int dtype;
    int64_t row, column;

    MRT_INLINE Grid at(int64_t r, int64_t c) const { return moved(r * row + c * column); }
    MRT_INLINE Grid moved(int64_t elements) const {
        // As an integer, since an absent or empty array's pointer is null.
        return {reinterpret_cast<char *>(uintptr_t(data) + elements * float_size(dtype)), dtype,
                row, column};
    }
    MRT_INLINE Grid transposed() const { return {data, dtype, column, row}; }
};

// Two axes of an operand, at position `first` of its first axis.
MRT_INLINE Grid grid_of(const void *data, const Operand &layout, int64_t first, int rows,
                        int columns) {
    const Grid grid = {static_cast<char *>(const_cast<void *>(data)), layout.dtype,
                       layout.stride[rows], layout.stride[columns]};
    return grid.moved(first * layout.stride[0]);
}

MRT_INLINE Grid grid_of(float *data, int64_t pitch) {
    return {reinterpret_cast<char *>(data), FLOAT32, pitch, 1};
}

// Splits N * LANES adjacent elements into every Nth, from each of the first N.
template <int N>
MRT_INLINE void deinterleave(F32 (&x)[N]) {
    static_assert(N == 3 || N == 4);
    if constexpr (N == 4) {
#if defined(MRT_ISA_AVX512)
        transpose_blocks(x[0], x[1], x[2], x[3]);
#elif defined(MRT_ISA_AVX2)
        const F32 a = x[0], b = x[1], c = x[2], d = x[3];
        x[0] = _mm256_permute2f128_ps(a, c, 0x20), x[1] = _mm256_permute2f128_ps(a, c, 0x31);
        x[2] = _mm256_permute2f128_ps(b, d, 0x20), x[3] = _mm256_permute2f128_ps(b, d, 0x31);
#endif
        transpose_quads(x);
    } else {
#if defined(MRT_ISA_AVX512)
        const F32 a = x[0], b = x[1], c = x[2];
        MRT_UNROLL
        for (int i = 0; i < 3; ++i) {
            const I32 from = 3 * lane_index() + i;
            x[i] = permute(permute(a, b, from), c,
                           select(from < 2 * LANES, lane_index(), from - LANES));
        }
#elif defined(MRT_ISA_AVX2)
        const F32 a = _mm256_blend_ps(x[0], x[1], 0xf0), c = _mm256_blend_ps(x[1], x[2], 0xf0);
        const F32 b = _mm256_permute2f128_ps(x[0], x[2], 0x21);
        const F32 late = _mm256_shuffle_ps(b, c, _MM_SHUFFLE(2, 1, 3, 2));
        const F32 early = _mm256_shuffle_ps(a, b, _MM_SHUFFLE(1, 0, 2, 1));
        x[0] = _mm256_shuffle_ps(a, late, _MM_SHUFFLE(2, 0, 3, 0));
        x[1] = _mm256_shuffle_ps(early, late, _MM_SHUFFLE(3, 1, 2, 0));
        x[2] = _mm256_shuffle_ps(early, c, _MM_SHUFFLE(3, 0, 3, 1));
#else
        const F32 late = shuffle<2, 3, 5, 6>(x[1], x[2]), early = shuffle<1, 2, 4, 5>(x[0], x[1]);
        x[0] = shuffle<0, 3, 4, 6>(x[0], late);
        x[1] = shuffle<0, 2, 5, 7>(early, late);
        x[2] = shuffle<1, 3, 4, 7>(early, x[2]);
#endif
    }
}

// Transposing the quads of four adjacent vectors leaves the columns in this order.
MRT_INLINE F32 to_quad_order(F32 x) {
#if defined(MRT_ISA_AVX512)
    return permute(x, x, lane_index() % 4 * 4 + lane_index() / 4);
#elif defined(MRT_ISA_AVX2)
    return shuffle<0, 2, 4, 6, 1, 3, 5, 7>(x, x);
#else
    return x;
#endif
}
MRT_INLINE F32 from_quad_order(F32 x) {
#if defined(MRT_ISA_AVX512)
    return to_quad_order(x);
#elif defined(MRT_ISA_AVX2)
    return shuffle<0, 4, 1, 5, 2, 6, 3, 7>(x, x);
#else
    return x;
#endif
}

// These two read whole vectors of columns, from a source whose rows are adjacent.
template <int ROWS, typename T>
MRT_INLINE void load_interleaved(const T *from, int64_t columns, float *to, int64_t pitch) {
    for (int64_t c = 0; c < columns; c += LANES) {
        F32 x[ROWS];
        MRT_UNROLL
        for (int r = 0; r < ROWS; ++r)
            x[r] = load(from + c * ROWS + r * LANES);
        deinterleave(x);
        MRT_UNROLL
        for (int r = 0; r < ROWS; ++r)
            store(to + r * pitch + c, x[r]);
    }
}

template <typename T>
MRT_NOINLINE void load_rows_of(const T *from, int64_t row, int64_t column, int64_t rows,
                               int64_t columns, float *to, int64_t pitch) {
    int64_t done = columns / LANES * LANES;
    if (column == 1) {
        for (int64_t r = 0; r < rows; ++r)
            for (int64_t c = 0; c < done; c += LANES)
                store(to + r * pitch + c, load(from + r * row + c));
    } else if (row == 1 && column == 4 && rows == 4) {
        load_interleaved<4>(from, done, to, pitch);
    } else if (row == 1 && column == 3 && rows == 3) {
        load_interleaved<3>(from, done, to, pitch);
    } else if (row == 1 && rows >= LANES) {
        transpose_lines(from, column, done, rows, to, pitch);
    } else {
        done = 0;
    }
    for (int64_t c = done; c < columns; c += LANES)
        for (int64_t r = 0; r < rows; ++r)
            store(to + r * pitch + c, gather(from + r * row + c * column, column, columns - c));
}

template <typename T>
MRT_NOINLINE void store_rows_of(T *to, int64_t row, int64_t column, int64_t rows, int64_t columns,
                                const float *from, int64_t pitch) {
    int64_t r = 0;
    if (column != 1 && row == 1 && columns >= LANES) {
        r = rows / LANES * LANES;
        for (int64_t next = 0; next < columns; next += LANES) {
            const int64_t c = min(next, columns - LANES);
            transpose_lines(from + c, pitch, r, LANES, to + c * column, column);
        }
    }
    for (; r < rows; ++r) {
        int64_t c = 0;
        for (; column == 1 && c + LANES <= columns; c += LANES)
            store(to + r * row + c, load(from + r * pitch + c));
        for (; c < columns; c += LANES)
            scatter(to + r * row + c * column, column, load(from + r * pitch + c), columns - c);
    }
}

// Each row of floats is padded with zeros to whole vectors.
inline void load_rows(const Grid &from, int64_t rows, int64_t columns, float *to, int64_t pitch) {
    with_dtype(from.dtype, [&](auto type) {
        const auto *data = reinterpret_cast<const decltype(type) *>(from.data);
        load_rows_of(data, from.row, from.column, rows, columns, to, pitch);
    });
}

// The rows of floats must be readable to whole vectors.
inline void store_rows(const Grid &to, int64_t rows, int64_t columns, const float *from,
                       int64_t pitch) {
    with_dtype(to.dtype, [&](auto type) {
        auto *data = reinterpret_cast<decltype(type) *>(to.data);
        store_rows_of(data, to.row, to.column, rows, columns, from, pitch);
    });
}

// Element by element, with no padding: for the few gates of a block.
MRT_NOINLINE inline void load_elements(const Grid &from, int rows, int columns, float *to) {
    for (int r = 0; r < rows; ++r)
        for (int c = 0; c < columns; ++c)
            *to++ = load_any(from.data, from.dtype, r * from.row + c * from.column);
}

MRT_NOINLINE inline void zero_rows(Grid to, int64_t rows, int64_t columns) {
    const bool across = to.column != 1 && to.row == 1;
    const int64_t lines = across ? columns : rows, length = across ? rows : columns;
    to = across ? to.transposed() : to;
    for (int64_t line = 0; line < lines && length > 0; ++line) {
        if (to.column == 1)
            __builtin_memset(to.at(line, 0).data, 0, length * float_size(to.dtype));
        else
            for (int64_t c = 0; c < length; c += LANES)
                store_any(to.at(line, c).data, to.dtype, 0, F32{}, length - c, to.column);
    }
}
