// The one layout of a packed Weight, on every device.
//
// A part is a run of tiles, expert after expert. A tile is 16 rows, and one stream of groups along
// K. A group is a head and then its blocks; a block is 32 weights of each row. Rows beyond N, and
// dense weights beyond K, are zero. Every piece starts on a 16-byte boundary, and blocks on 32.
//
// A head is these planes, each with the 16 rows side by side. Dense weights have none.
//
//     scale                              scale_dtype
//     minimum, if affine                 scale_dtype
//     sub-scale [blocks][subs]           int8
//     sub-minimum [blocks][subs], if affine    int8
//
//     weight = scale * sub-scale * (code - zero) + minimum * sub-minimum
//
// A missing sub-scale is 1. Codes are unsigned, and `zero` is 0 if affine and else half their
// range. CODES_TABLE, CODES_ODD and CODES_FP4 each have their own meaning for (code - zero).
//
// A block is lines of 64 bytes: one little-endian word of each row. So a CPU multiplies a line by
// four broadcast activations and needs no horizontal sums, and a GPU's 16-byte load serves 4 rows.
// Byte i of the word in line j holds:
//
//     2 bits      j < 2    weight 16j + 8s + 4n + i in bit pair s of nibble n
//     3 bits      j = 2    then the third bit of weight 8s + 4n + i in bit s of nibble n
//     4 bits      j < 4    weight 8j + i in its low nibble, and 8j + 4 + i in its high one
//     5 bits      j = 4    after those nibbles, the fifth bit of weight 4s + i in bit s
//     6 bits      j = 4, 5 after those nibbles, the top bits of 16(j - 4) + 4s + i in bit pair s
//     8 bits      j < 8    weight 4j + i
//
// A word of 16-bit floats holds weights 2j and 2j + 1, and one of float32 weight j.
#pragma once

#include "params.h"

// The non-linear 4-bit values of ggml's IQ4 types.
#define IQ4_VALUES -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113

constexpr bool is_dense(int codes) {
    return codes >= CODES_F16;
}

// Also the lines of a block.
constexpr int code_bits(int codes) {
    return codes == CODES_2     ? 2
           : codes == CODES_3   ? 3
           : codes == CODES_5   ? 5
           : codes == CODES_6   ? 6
           : codes == CODES_8   ? 8
           : codes == CODES_F32 ? 32
           : is_dense(codes)    ? 16
                                : 4;
}

// `zero` where there is no minimum. For CODES_ODD it goes with twice the code.
constexpr int code_zero(int codes) {
    return codes == CODES_ODD ? 15 : 1 << (code_bits(codes) - 1) % 8;
}

constexpr int block_bytes(int codes) {
    return code_bits(codes) * LINE_BYTES;
}

// These give bytes from the start of a tile, to row 0 of what block `block` needs.
inline int scale_offset(WeightLayout layout, int block) {
    return (block >> layout.group_shift) * layout.group_bytes;
}

inline int scale_plane_bytes(WeightLayout layout) {
    return TILE_ROWS * float_size(layout.scale_dtype);
}

inline int minimum_offset(WeightLayout layout, int block) {
    return scale_offset(layout, block) + scale_plane_bytes(layout);
}

inline int place_in_group(WeightLayout layout, int block) {
    return block & ((1 << layout.group_shift) - 1);
}

// The second half's, if subs is 2, follow TILE_ROWS bytes later.
inline int sub_scale_offset(WeightLayout layout, int block) {
    return scale_offset(layout, block) + (scale_plane_bytes(layout) << layout.affine) +
           place_in_group(layout, block) * layout.subs * TILE_ROWS;
}

inline int sub_minimum_offset(WeightLayout layout, int block) {
    return sub_scale_offset(layout, block) + (layout.subs * TILE_ROWS << layout.group_shift);
}

inline int codes_offset(WeightLayout layout, int block) {
    return scale_offset(layout, block) + layout.head_bytes +
           place_in_group(layout, block) * block_bytes(layout.codes);
}
