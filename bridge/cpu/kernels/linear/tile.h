// Reads packed tiles (shaders/linear/layout.h), LANES of their rows at a time.
#pragma once

#include "cpu/simd/vector_dot.h"

#include "linear/params.h"

#include "linear/layout.h"

constexpr int QUADS = BLOCK / 4; // a quad is four weights of each row, a byte each
constexpr int DENSE_STEP = 8;    // dense weights are read this many at a time

template <int N>
struct Constant {
    static constexpr int value = N;
};

// Calls body(Constant<codes>{}).
template <int CODES = 0, typename Body>
MRT_INLINE void with_codes(int codes, const Body &body) {
    if (codes == CODES)
        body(Constant<CODES>{});
    else if constexpr (CODES < CODES_F32)
        with_codes<CODES + 1>(codes, body);
}

// The bits that a code has once it is in a quad.
constexpr int quad_bits(int codes) {
    return codes == CODES_TABLE                       ? 8
           : codes == CODES_ODD || codes == CODES_FP4 ? 5
                                                      : code_bits(codes);
}

// The byte in a quad that stands for the minimum if there is one, and else for 0. To suit
// `dot_bytes`, 8-bit codes may have lost 128.
constexpr int quad_zero(int codes, bool affine) {
    const int zero = codes == CODES_TABLE ? 128 : codes == CODES_FP4 ? 12 : code_zero(codes);
    return (affine ? 0 : zero) - (SIGNED_BYTES && quad_bits(codes) == 8 ? 128 : 0);
}

// Moves bit FROM of each byte to bit TO.
template <int FROM, int TO>
MRT_INLINE U32 moved(U32 x) {
    if constexpr (FROM > TO)
        return x >> (FROM - TO);
    else
        return x << (TO - FROM);
}

// `words` is the first row's word in the block's first line.
template <int CODES, int Q = 0>
MRT_INLINE void load_quads(const uint8_t *words, U32 (&quads)[QUADS]) {
    static constexpr int8_t TABLE[] = {IQ4_VALUES};
    static constexpr int8_t FP4_PLUS_12[] = {12, 13, 14, 15, 16, 18, 20, 24,
                                             12, 11, 10, 9,  8,  6,  4,  0};
    const auto line = [&](int j) { return load_bits<U32>(words + j * LINE_BYTES); };
    U32 &quad = quads[Q];
    quad = CODES == CODES_8     ? line(Q)
           : CODES <= CODES_3   ? line(Q / 4) >> (Q % 2 * 4 + (Q & 2)) & 0x03030303
           : CODES == CODES_ODD ? moved<Q % 2 * 4, 1>(line(Q / 2)) & 0x1e1e1e1e
                                : line(Q / 2) >> (Q % 2 * 4) & 0x0f0f0f0f;
    if constexpr (CODES == CODES_3)
        quad |= moved<Q % 2 * 4 + Q / 2, 2>(line(2)) & 0x04040404;
    if constexpr (CODES == CODES_5)
        quad |= moved<Q, 4>(line(4)) & 0x10101010;
    if constexpr (CODES == CODES_6)
        quad |= moved<Q % 4 * 2, 4>(line(4 + Q / 4)) & 0x30303030;
    if constexpr (CODES == CODES_TABLE || CODES == CODES_FP4)
        quad = look_up_bytes(CODES == CODES_FP4 ? FP4_PLUS_12 : TABLE, quad);
    if constexpr (CODES == (SIGNED_BYTES ? CODES_8 : CODES_TABLE))
        quad ^= 0x80808080;
    if constexpr (Q + 1 < QUADS)
        load_quads<CODES, Q + 1>(words, quads);
}

// The DENSE_STEP weights of each row whose words start at `words`.
template <int CODES>
MRT_INLINE void load_dense(const uint8_t *words, F32 (&weights)[DENSE_STEP]) {
    constexpr int LINES = DENSE_STEP * code_bits(CODES) / 32;
    MRT_UNROLL
    for (int j = 0; j < LINES; ++j) {
        const U32 line = load_bits<U32>(words + j * LINE_BYTES);
        if constexpr (CODES == CODES_F32)
            weights[j] = F32(line);
        else if constexpr (CODES == CODES_BF16)
            weights[2 * j] = F32(line << 16), weights[2 * j + 1] = F32(line & 0xffff0000);
        else
            split_halves(line, weights[2 * j], weights[2 * j + 1]);
    }
}

// A block's scales, or its minimums: a plane of floats, times sub-scales if the layout has them.
template <int HALVES>
MRT_INLINE void load_factors(const WeightLayout &layout, const uint8_t *plane, const uint8_t *subs,
                             int row, F32 (&factors)[HALVES]) {
    const F32 base =
        layout.scale_dtype == FLOAT16    ? load(reinterpret_cast<const Half *>(plane) + row)
        : layout.scale_dtype == BFLOAT16 ? load(reinterpret_cast<const Bfloat *>(plane) + row)
                                         : load(reinterpret_cast<const float *>(plane) + row);
    MRT_UNROLL
    for (int half = 0; half < HALVES; ++half) {
        const uint8_t *const bytes = subs + half * TILE_ROWS + row;
        factors[half] = HALVES > 1 || layout.subs ? base * to_float(load_bytes(bytes)) : base;
    }
}

// Writes a block of LANES rows from `row` on as float32: weight k goes to to[k * TILE_ROWS].
template <int CODES>
void dequantize_block(const WeightLayout &layout, const uint8_t *tile, int block, int row,
                      float *to) {
    const uint8_t *const words = tile + codes_offset(layout, block) + 4 * row;
    if constexpr (is_dense(CODES)) {
        for (int k = 0; k < BLOCK; k += DENSE_STEP) {
            F32 weights[DENSE_STEP];
            load_dense<CODES>(words + k * block_bytes(CODES) / BLOCK, weights);
            for (int i = 0; i < DENSE_STEP; ++i)
                store(to + (k + i) * TILE_ROWS, weights[i]);
        }
    } else {
        U32 quads[QUADS];
        load_quads<CODES>(words, quads);
        F32 scale[1] = {}, minimum[1] = {};
        MRT_NO_UNROLL
        for (int q = 0; q < QUADS; ++q) {
            const uint8_t *const half = tile + (layout.subs == 2 ? q / 4 * TILE_ROWS : 0);
            if (q % 4 == 0)
                load_factors(layout, tile + scale_offset(layout, block),
                             half + sub_scale_offset(layout, block), row, scale);
            if (q % 4 == 0 && layout.affine)
                load_factors(layout, tile + minimum_offset(layout, block),
                             half + sub_minimum_offset(layout, block), row, minimum);
            for (int i = 0; i < 4; ++i) {
                const U32 top = quads[q] << (24 - 8 * i);
                const I32 code = SIGNED_BYTES ? I32(top) >> 24 : I32(top >> 24);
                const F32 centred = to_float(code - quad_zero(CODES, layout.affine));
                store(to + (4 * q + i) * TILE_ROWS, scale[0] * centred + minimum[0]);
            }
        }
    }
}

[[maybe_unused]] void dequantize_block(const WeightLayout &layout, const uint8_t *tile, int block,
                                       int row, float *to) {
    with_codes(layout.codes, [&](auto codes) {
        dequantize_block<decltype(codes)::value>(layout, tile, block, row, to);
    });
}

MRT_INLINE const uint8_t *tile_of(const uint8_t *data, const WeightPart &part, int64_t tile) {
    return data + part.offset + tile * part.tile_bytes;
}
