// Reads the formats of checkpoints, LANES rows at a time. GGUF's block types are ggml's, and the
// affine format is MLX's.
#pragma once

#include "iq3_grid.h"
#include "tile.h"

constexpr int SPAN = 256, SPAN_BLOCKS = SPAN / BLOCK; // the weights of a row that are read at once

// A span's bytes, with each row in a lane.
struct Span {
    U32 words[SPAN + LANES];

    // Rows from `rows` on are zero, and so is the rest of the last word.
    void read(const uint8_t *first, int64_t stride, int rows, int size) {
        for (int start = 0; start < size; start += sizeof(U32)) {
            F32 square[LANES] = {};
            const int count = size - start;
            for (int row = 0; row < min(rows, LANES); ++row) {
                if (count >= int(sizeof(U32)))
                    square[row] = load_bits<F32>(first + row * stride + start);
                else
                    __builtin_memcpy(square + row, first + row * stride + start, count);
            }
            transpose(square);
            __builtin_memcpy(words + start / 4, square, sizeof square);
        }
    }

    // The 32 bits from bit `at` on. Those beyond the last word are undefined.
    MRT_INLINE U32 bits(int at) const {
        const U32 *const word = words + at / 32;
        return at % 32 ? word[0] >> at % 32 | word[1] << (32 - at % 32) : word[0];
    }
    MRT_INLINE U32 bytes(int at) const { return bits(8 * at); }
    MRT_INLINE U32 field(int at, int width) const { return bits(at) & ((1u << width) - 1); }
    // The same `width` bits of four adjacent bytes.
    MRT_INLINE U32 quad(int at, int shift, int width) const {
        return bytes(at) >> shift & 0x01010101u * ((1 << width) - 1);
    }
};

// A block, in the terms of layout.h. Scales and minimums are bits.
struct Fields {
    U32 quads[QUADS];
    U32 scale, minimum;
    U32 sub_scales[2], sub_minimums[2];
};

// Bit i of each lane becomes the lowest bit of its byte i.
MRT_INLINE U32 spread(U32 bits) {
    return (bits & 15) * 0x00204081u & 0x01010101u;
}

// Sixteen bytes, whose low nibbles are the first half of a block.
void read_nibbles(const Span &s, int at, Fields &f) {
    for (int q = 0; q < QUADS; ++q)
        f.quads[q] = s.quad(at + q % 4 * 4, q / 4 * 4, 4);
}

// Q4_0, Q4_1, Q5_0, Q5_1, Q8_0 and IQ4_NL: a scale, a minimum, fifth bits, codes; as it has them.
void read_small(const Span &s, const WeightLayout &layout, int block, Fields &f) {
    const int head = 2 << layout.affine, at = block * (head + 4 * code_bits(layout.codes));
    f.scale = s.bytes(at), f.minimum = s.bytes(at + 2);
    if (layout.codes == CODES_8) {
        for (int q = 0; q < QUADS; ++q)
            f.quads[q] = s.bytes(at + head + 4 * q) ^ 0x80808080;
        return;
    }
    read_nibbles(s, at + head + (layout.codes == CODES_5 ? 4 : 0), f);
    for (int q = 0; q < QUADS && layout.codes == CODES_5; ++q)
        f.quads[q] |= spread(s.bytes(at + head) >> 4 * q) << 4;
}

// A K type's minimum is subtracted.
MRT_INLINE U32 negated(U32 half) {
    return half ^ 0x8000;
}

void read_q4_k_or_q5_k(const Span &s, bool fifth_bits, int block, Fields &f) {
    f.scale = s.bytes(0), f.minimum = negated(s.bytes(2));
    const auto sub = [&](int minimum) {
        const int six = 8 * (4 + 4 * minimum + block % 4); // where the first four blocks' are
        return block < 4 ? s.field(six, 6)
                         : s.field(8 * (8 + block) + 4 * minimum, 4) | s.field(six + 6, 2) << 4;
    };
    f.sub_scales[0] = sub(0), f.sub_minimums[0] = sub(1);
    for (int q = 0; q < QUADS; ++q) {
        f.quads[q] = s.quad((fifth_bits ? 48 : 16) + block / 2 * 32 + 4 * q, block % 2 * 4, 4);
        if (fifth_bits)
            f.quads[q] |= s.quad(16 + 4 * q, block, 1) << 4;
    }
}

// Two bits of each weight, in 64 bytes.
MRT_INLINE U32 bit_pairs(const Span &s, int at, int block, int q) {
    return s.quad(at + block / 4 * 32 + 4 * q, block % 4 * 2, 2);
}

void read_q6_k(const Span &s, int block, Fields &f) {
    f.scale = s.bytes(208);
    for (int half = 0; half < 2; ++half)
        f.sub_scales[half] = s.bytes(192 + 2 * block + half);
    for (int q = 0; q < QUADS; ++q)
        f.quads[q] = s.quad(block / 4 * 64 + block % 2 * 32 + 4 * q, block % 4 / 2 * 4, 4) |
                     bit_pairs(s, 128, block, q) << 4;
}

void read_q2_k(const Span &s, int block, Fields &f) {
    f.scale = s.bytes(80), f.minimum = negated(s.bytes(82));
    for (int half = 0; half < 2; ++half) {
        f.sub_scales[half] = s.field(8 * (2 * block + half), 4);
        f.sub_minimums[half] = s.field(8 * (2 * block + half) + 4, 4);
    }
    for (int q = 0; q < QUADS; ++q)
        f.quads[q] = bit_pairs(s, 16, block, q);
}

void read_q3_k(const Span &s, int block, Fields &f) {
    f.scale = s.bytes(108);
    for (int half = 0, j = 2 * block; half < 2; ++half, ++j) {
        const U32 low = s.field(8 * (96 + j % 8) + j / 8 * 4, 4);
        f.sub_scales[half] = (low | s.field(8 * (104 + j % 4) + j / 4 * 2, 2) << 4) - 32;
    }
    for (int q = 0; q < QUADS; ++q)
        f.quads[q] = bit_pairs(s, 32, block, q) | s.quad(4 * q, block, 1) << 2;
}

void read_iq4_xs(const Span &s, int block, Fields &f) {
    f.scale = s.bytes(0);
    f.sub_scales[0] = (s.field(32 + 4 * block, 4) | s.field(16 + 2 * block, 2) << 4) - 32;
    read_nibbles(s, 8 + 16 * block, f);
}

// Nine bits choose a quad's four odd sizes, and four more their signs.
void read_iq3_s(const Span &s, int block, Fields &f) {
    f.scale = s.bytes(0);
    f.sub_scales[0] = s.field(8 * 106 + 4 * block, 4) * 2 + 1;
    for (int q = 0, j = block * QUADS; q < QUADS; ++q, ++j) {
        U32 entry = s.field(8 * (2 + j), 8) | s.field(8 * 66 + j, 1) << 8;
        for (int lane = 0; lane < LANES; ++lane)
            entry[lane] = IQ3_GRID[entry[lane]];
        const U32 steps =
            (entry & 7) | (entry & 070) << 5 | (entry & 0700) << 10 | entry >> 9 << 24;
        // The odd number 2 * step + 1 has the code 8 + step, and its negative 7 - step.
        f.quads[q] = (steps | 0x08080808) ^ spread(s.bits(8 * 74 + 4 * j)) * 15;
    }
}

// The bfloat16 for 2^(e - 128), where e is the low byte. That is half of an MX block's scale.
MRT_INLINE U32 mx_scale(U32 bytes) {
    const U32 e = bytes & 255;
    return select(I32(e) < 2, (e + 1) << 5, (e - 1) << 7);
}

void read_mxfp4(const Span &s, int block, Fields &f) {
    f.scale = mx_scale(s.bytes(17 * block));
    read_nibbles(s, 17 * block + 1, f);
}

// A row is one stream of `width`-bit codes.
void read_mlx_codes(const Span &s, int width, int block, Fields &f) {
    const uint32_t mask = (1u << width) - 1;
    for (int q = 0; q < QUADS; ++q) {
        const U32 four = s.bits((block * BLOCK + 4 * q) * width);
        f.quads[q] = (four & mask) | (four >> width & mask) << 8 |
                     (four >> 2 * width & mask) << 16 | (four >> 3 * width & mask) << 24;
    }
}

// Rounds floats of type `dtype` to Q8_0 or Q4_0, as ggml does.
void quantize_block(const Span &s, int dtype, bool eight_bits, int block, Fields &f) {
    F32 x[BLOCK], extreme = {};
    for (int k = 0; k < BLOCK; k += 2) {
        const U32 *const word = s.words + (block * BLOCK + k) * float_size(dtype) / 4;
        if (dtype == FLOAT32)
            x[k] = F32(word[0]), x[k + 1] = F32(word[1]);
        else if (dtype == BFLOAT16)
            x[k] = F32(word[0] << 16), x[k + 1] = F32(word[0] & 0xffff0000);
        else
            split_halves(word[0], x[k], x[k + 1]);
    }
    for (const F32 value : x) // as integers, so that NaN is kept
        extreme = select(I32(abs(value)) > I32(abs(extreme)), value, extreme);
    const F32 scale = eight_bits ? abs(extreme) / 127.f : extreme / -8.f;
    const F32 inverse = select(abs(scale) > 0x1p-120f, 1.f / scale, F32{});
    Half rounded[LANES];
    store(rounded, scale);
    f.scale = load_widened(rounded);
    for (int k = 0; k < BLOCK; ++k) {
        const F32 y = min(max(x[k] * inverse, splat(-127.f)), splat(127.f));
        const F32 half = F32((U32(y) & 0x80000000) | U32(splat(0.49999997f)));
        const I32 whole = __builtin_convertvector(eight_bits ? y + half : y + 8.5f, I32);
        const U32 code = U32(eight_bits ? whole + 128 : min(max(whole, I32{}), splat(15)));
        f.quads[k / 4] = k % 4 ? f.quads[k / 4] | code << k % 4 * 8 : code;
    }
}
