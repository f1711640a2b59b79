// Reads rows of activations, eight elements at a time.
#pragma once

#include "params_gpu.h"
#include "unpack.h"

// An aligned row that can be read up to a multiple of eight elements.
struct Row {
    const device uchar *bytes;
    int dtype;
};

// The planner keeps strides within 32 bits, which saves most of the address arithmetic.
inline long along(constant Operand &array, int axis, int index) {
    return long(int(array.stride[axis])) * long(index);
}

// Where anything is `Known` (unpack.h), so is that activations are float32.
template <long Known = 0>
inline Row row_of(const device uchar *base, constant Operand &array, int row) {
    const int dtype = Known ? int(FLOAT32) : array.dtype;
    return {base + along(array, 0, row) * float_size(dtype), dtype};
}

struct Eight {
    uint4 bits[2];

    // Nothing is read, and all is zero, unless it is `wanted`.
    void fetch(bool wanted, Row row, int first) thread {
        const bool wide = row.dtype == FLOAT32;
        const device uint4 *from =
            (const device uint4 *)row.bytes + (wide ? first >> 2 : first >> 3);
        bits[0] = bits[1] = uint4(0u);
        if (wanted)
            bits[0] = fetch_bytes<16>(from);
        if (wanted && wide)
            bits[1] = fetch_bytes<16>(from + 1);
    }

    // Only the first `count` elements are kept.
    void widen(int dtype, int count, thread float *to) const thread {
        float4 low = as_type<float4>(bits[0]), high = as_type<float4>(bits[1]);
        if (dtype != FLOAT32) {
            const int narrow = dtype == FLOAT16 ? FLOAT16 : BFLOAT16;
            low = widened(bits[0], narrow);
            high = widened(uint4(bits[0].z, bits[0].w, 0u, 0u), narrow);
        }
        UNROLL for (int i = 0; i < 4; ++i) {
            to[i] = i < count ? low[i] : 0.0f;
            to[i + 4] = i + 4 < count ? high[i] : 0.0f;
        }
    }
};

// Elements `first` and on of x times `norm`'s weight, if there is one, with zeros beyond `width`.
// Their squares before that are added up, since the norm's other factor can wait until the end.
struct Weighted {
    Eight x, weight;

    void fetch(Row row, Row norm, bool normed, int first, int width) thread {
        x.fetch(first < width, row, first);
        weight.fetch(normed && first < width, norm, first);
    }

    void widen(Row row, Row norm, bool normed, int count, thread float &squares,
               thread float *to) const thread {
        x.widen(row.dtype, count, to);
        if (!normed)
            return;
        float weights[8];
        weight.widen(norm.dtype, count, weights);
        UNROLL for (int i = 0; i < 8; ++i) {
            squares = fma(to[i], to[i], squares);
            to[i] *= weights[i];
        }
    }
};

inline float norm_factor(float squares, int width, float eps) {
    return rsqrt(fast::divide(squares, float(width)) + eps);
}

// For the matrix units x lies in bands of 8 rows, as bfloat16. A threadgroup's bands lie as
// [steps][quarters of a block][bands][cells], and a cell is eight elements.
#define BAND_CELLS 64

inline int band_cell(int block, int row) {
    return (block & 1) * 32 + row * 4 + (block >> 1);
}

inline long bands_start(int group, int bands, int width) {
    return long(group) * long((width + STEP - 1) / STEP * 4 * bands * BAND_CELLS);
}

// The cell of a row's elements 8 * piece and on.
inline long cell_of_piece(uint row, uint piece, uint bands, int width) {
    const uint group = row / BAND / bands, band = row / BAND - group * bands;
    const uint quarter = piece / 32u * 4u + piece % 4u;
    return bands_start(int(group), int(bands), width) + int((quarter * bands + band) * BAND_CELLS) +
           band_cell(int(piece / 4u % 8u), int(row % BAND));
}
