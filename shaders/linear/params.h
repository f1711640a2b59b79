// How a Weight's parts are described to kernels (layout.h explains the bytes), and the parameters
// of the CPU's kernels.
#pragma once

#include "common/operand.h"

enum Tiling { TILE_ROWS = 16, BLOCK = 32, LINE_BYTES = 64, MAX_PARTS = 8 };

// What a block holds for each weight. CODES_TABLE is 4 bits that index IQ4_VALUES.
enum Codes { CODES_4, CODES_TABLE, CODES_5, CODES_6, CODES_8, CODES_F16, CODES_BF16, CODES_F32 };

struct WeightLayout {
    int32_t codes;       // one of Codes
    int32_t affine;      // 1: there are minimums. 0: codes are centred on zero
    int32_t subs;        // 8-bit sub-scales a block: 0, 1, or 2 (one for each 16 weights)
    int32_t group_shift; // a group is 2^group_shift blocks
    int32_t scale_dtype; // of the scales and minimums
    int32_t head_bytes, group_bytes;
};

// Rows of a Weight that have one layout.
struct WeightPart {
    int64_t offset; // of its first tile, in bytes
    int32_t tile_bytes;
    int32_t first_row, rows; // in the whole Weight; `rows` is each expert's
    int32_t first_tile;      // the tiles of the parts before it
    WeightLayout layout;
    int32_t tiles; // each expert's
};
