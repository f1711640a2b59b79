// How a Weight's parts are described to kernels (layout.h explains the bytes), and the parameters
// of the CPU's kernels.
#pragma once

#include "common/operand.h"

enum Tiling { TILE_ROWS = 16, BLOCK = 32, LINE_BYTES = 64, MAX_PARTS = 8 };

// What a block holds for each weight: so many bits, or a float.
enum Codes {
    CODES_2,
    CODES_3,
    CODES_4,
    CODES_TABLE, // 4 bits that index IQ4_VALUES
    CODES_5,
    CODES_6,
    CODES_8,
    CODES_ODD, // 4 bits that count the odd numbers from -15; only IQ3_S has them
    CODES_FP4, // 4 bits that stand for twice an E2M1 float; only MXFP4 has them
    CODES_F16,
    CODES_BF16,
    CODES_F32
};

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

// What a gated product makes of its two sums.
struct Gating {
    Operand gate_bias, up_bias; // [experts, N]; both or neither
    int32_t activation;         // one of Activation
    float limit;                // of ACTIVATION_CLAMPED_SILU
};

struct RowsParams {
    Operand tokens, y; // [rows], [rows, width]
    WeightPart table;
    int32_t rows, width;
};

// The rest is for the CPU alone.

enum WeightFormat {
    FORMAT_FLOATS,
    FORMAT_SMALL_BLOCKS, // GGUF's types with 32 weights a block
    FORMAT_Q2_K,
    FORMAT_Q3_K,
    FORMAT_Q4_K_OR_Q5_K,
    FORMAT_Q6_K,
    FORMAT_IQ3_S,
    FORMAT_IQ4_XS,
    FORMAT_MXFP4, // GGUF's blocks
    FORMAT_MLX    // a stream of codes, with scales apart, as is also transformers' MXFP4
};

struct PackParams {
    Operand data, scales, minimums; // bytes, as [experts, rows, bytes]; the last two are MLX's
    WeightPart part;
    int64_t first_tile, tiles; // those to pack, counted through the experts
    int32_t row_bytes;
    int32_t span_bytes;  // that 256 weights take in `data`
    int32_t format;      // one of WeightFormat
    int32_t float_dtype; // with FORMAT_FLOATS
};

struct ProductsParams {
    Operand x, norm;           // [rows, width] with a unit stride; [width]
    Operand bias, residual, y; // [N], [rows, N], [rows, N]
    WeightPart parts[8], up;
    Gating gating;
    int32_t part_count, rows, width;
    float eps;
};

struct FeedForwardParts {
    WeightPart gate, up, down;
};

struct RouterParams {
    Operand x, norm;      // [rows, width] with a unit stride; [width]
    Operand bias, scales; // [1, experts], [experts]
    WeightPart router;
    int32_t rows, width, k, normalize;
    float eps;
};

struct ExpertsParams {
    Operand x, norm, vector; // [rows, width] with a unit stride; [width]; [width]
    Operand residual, y;     // [rows, width]
    Operand down_bias;       // [experts, width]
    FeedForwardParts routed, shared;
    Gating gating;
    int32_t rows, width, experts, k;
    float eps;
};
