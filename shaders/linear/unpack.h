// Turns packed blocks (layout.h) into floats. Nothing else on a GPU knows a format.
//
// A lane takes one block of `Count` adjacent rows, 1, 2 or 4, and the components of a vector are
// those rows. It fetches all of the block before it uses any, and so waits for memory only once.
#pragma once

#include "common/loads.h"
#include "layout.h"

// A kernel is built for a `Set` of Codes, one bit each. This calls `function<codes>(...)`.
#define IF_CODES(one, set, codes, function, arguments)                                             \
    if (((set) >> one & 1) != 0 && ((set) == 1 << one || (codes) == one))                          \
    function<one> arguments
#define WITH_CODES(...)                                                                            \
    IF_CODES(CODES_2, __VA_ARGS__);                                                                \
    else IF_CODES(CODES_3, __VA_ARGS__);                                                           \
    else IF_CODES(CODES_4, __VA_ARGS__);                                                           \
    else IF_CODES(CODES_TABLE, __VA_ARGS__);                                                       \
    else IF_CODES(CODES_5, __VA_ARGS__);                                                           \
    else IF_CODES(CODES_6, __VA_ARGS__);                                                           \
    else IF_CODES(CODES_8, __VA_ARGS__);                                                           \
    else IF_CODES(CODES_ODD, __VA_ARGS__);                                                         \
    else IF_CODES(CODES_FP4, __VA_ARGS__);                                                         \
    else IF_CODES(CODES_F16, __VA_ARGS__);                                                         \
    else IF_CODES(CODES_BF16, __VA_ARGS__);                                                        \
    else IF_CODES(CODES_F32, __VA_ARGS__)
#define ALL_CODES ((2 << CODES_F32) - 1)

// The rest of a layout can be read at run time, but a step takes about 30% fewer instructions if it
// is `Known` when the kernel is built. That has a byte for each of the Codes before CODES_ODD,
// which is 0 or has these fields, from the lowest: 1, affine, and two bits each of subs,
// group_shift, scale_dtype. The two Codes after those have only one layout each.
template <int Codes, long Known>
inline WeightLayout known_layout(constant WeightLayout &given) {
    const int bits = Codes == CODES_ODD   ? 1 | 1 << 2 | 3 << 4 | FLOAT16 << 6
                     : Codes == CODES_FP4 ? 1 | BFLOAT16 << 6
                                          : int(Known >> (8 * (Codes % 8))) & 255;
    if (is_dense(Codes) || bits == 0)
        return {Codes,
                given.affine,
                given.subs,
                given.group_shift,
                given.scale_dtype,
                given.head_bytes,
                given.group_bytes};
    WeightLayout layout = {Codes, bits >> 1 & 1, bits >> 2 & 3, bits >> 4 & 3, bits >> 6, 0, 0};
    const int subs_bytes = layout.subs * TILE_ROWS << layout.group_shift;
    layout.head_bytes = (scale_plane_bytes(layout) + subs_bytes) << layout.affine;
    layout.group_bytes = layout.head_bytes + (block_bytes(Codes) << layout.group_shift);
    return layout;
}

struct CodeTable {
    float values[16];
};

inline float looked_up(threadgroup const CodeTable &table, uint bytes) {
    return *(const threadgroup float *)((const threadgroup uchar *)table.values + bytes);
}

template <int Set>
inline void fill_table(threadgroup CodeTable &table, Place at) {
    if ((Set >> CODES_TABLE & 1) == 0)
        return;
    const float values[16] = {IQ4_VALUES};
    if (at.index == 0u) {
        UNROLL for (int i = 0; i < 16; ++i) table.values[i] = values[i];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
}

inline const device uchar *tile_of(const device uchar *weight, constant WeightPart &part,
                                   int expert, int tile) {
    return weight + part.offset + long(expert * part.tiles + tile) * long(part.tile_bytes);
}

// Lanes beyond K take this block again, and multiply it by zeros.
inline int last_block(int width) {
    return int(uint(width - 1) / BLOCK);
}

// Four floats of a run-time type, from the first 8 or 16 bytes.
inline float4 widened(uint4 bits, int dtype) {
    if (dtype == FLOAT16)
        return float4(float2(as_type<half2>(bits.x)), float2(as_type<half2>(bits.y)));
    if (dtype == BFLOAT16)
        bits = uint4(bits.x << 16, bits.x & 0xffff0000u, bits.y << 16, bits.y & 0xffff0000u);
    return as_type<float4>(bits);
}

// Each word holds two halves, which go `apart` places from each other.
inline void split_halves(uint4 words, thread float4 *to, int apart) {
    UNROLL for (int row = 0; row < 4; ++row) {
        const half2 pair = as_type<half2>(uint(words[row]));
        to[0][row] = float(pair.x);
        to[apart][row] = float(pair.y);
    }
}

// A masked code, read as a half, is a subnormal multiple of the code, and widens exactly. That
// needs no integer conversion and few shifts, both of which are slow on Apple's GPUs.
inline void split_bytes(uint4 words, uint mask, thread float4 *to) {
    split_halves(words & mask, to, 2);
    split_halves(words >> 8u & mask, to + 1, 2);
}

// Shifts bit `from` to bit `to`.
inline uint4 moved(uint4 words, int from, int to) {
    return from < to ? words << uint(to - from) : words >> uint(from - to);
}

constexpr bool has_minimum(int codes) {
    return !is_dense(codes) && codes != CODES_TABLE && codes != CODES_FP4;
}

// What makes a whole code again of number i of eight.
constexpr float code_factor(int codes, int i) {
    const int shift = i >= 4 && code_bits(codes) <= 4 ? 4 : 0;
    return codes == CODES_FP4    ? 32768.0f
           : !has_minimum(codes) ? 1.0f
                                 : float((codes == CODES_ODD ? 2 : 1) << (24 - shift));
}

// weight = scale * code + minimum, in each half of a block.
struct Scales {
    float4 scale[2], minimum[2];
};

// Lines beyond the first `Most` are fetched as they are needed.
template <int Codes, int Count, int Most = 8>
struct Block {
    enum { BITS = code_bits(Codes), HELD = BITS < Most ? BITS : Most };

    uint4 held[HELD];
    const device uchar *lines;
    uint4 scale, minimum;
    uint sub_scale[2], sub_minimum[2];

    void fetch(const device uchar *tile, WeightLayout layout, int block, int row) thread {
        const int start =
            is_dense(Codes) ? block * block_bytes(Codes) : codes_offset(layout, block);
        lines = tile + uint(start + 4 * row);
        UNROLL for (int j = 0; j < HELD; ++j) {
            held[j] = fetch_bytes<4 * Count>(lines + j * LINE_BYTES);
        }
        if (is_dense(Codes))
            return;
        const bool wide = layout.scale_dtype == FLOAT32;
        const device uchar *scales =
            tile + uint(scale_offset(layout, block) + (wide ? 4 : 2) * row);
        scale = minimum = uint4(0u);
        if (wide)
            scale = fetch_bytes<4 * Count>(scales);
        if (wide && layout.affine)
            minimum = fetch_bytes<4 * Count>(scales + 4 * TILE_ROWS);
        if (!wide)
            scale = fetch_bytes<2 * Count>(scales);
        if (!wide && layout.affine)
            minimum = fetch_bytes<2 * Count>(scales + 2 * TILE_ROWS);
        const device uchar *subs = tile + uint(sub_scale_offset(layout, block) + row);
        const int apart = sub_minimum_offset(layout, 0) - sub_scale_offset(layout, 0);
        UNROLL for (int i = 0; i < 2; ++i, subs += TILE_ROWS) {
            sub_scale[i] = sub_minimum[i] = 0u;
            if (layout.subs > i)
                sub_scale[i] = fetch_bytes<Count>(subs).x;
            if (layout.subs > i && layout.affine)
                sub_minimum[i] = fetch_bytes<Count>(subs + apart).x;
        }
    }

    Scales scales(WeightLayout layout) const thread {
        if (is_dense(Codes))
            return {{float4(1.0f), float4(1.0f)}, {float4(0.0f), float4(0.0f)}};
        const float zero = has_minimum(Codes) ? float(code_zero(Codes)) : 0.0f;
        const float4 a = widened(scale, layout.scale_dtype);
        const float4 b = layout.affine ? widened(minimum, layout.scale_dtype) : a * -zero;
        Scales result = {{a, a}, {b, b}};
        UNROLL for (int i = 0; i < 2; ++i) {
            if (layout.subs > i) {
                const uint subs = layout.affine ? sub_minimum[i] : sub_scale[i];
                result.scale[i] = result.scale[1] = a * float4(as_type<char4>(sub_scale[i]));
                result.minimum[i] = result.minimum[1] = b * float4(as_type<char4>(subs));
            }
        }
        return result;
    }

    uint4 line(int j) const thread {
        return j < HELD ? held[j % HELD] : fetch_bytes<4 * Count>(lines + j * LINE_BYTES);
    }

    // The low bits of codes 8 * quarter and on, laid out as a line of 4-bit codes. With fewer bits,
    // the rest of each nibble is undefined.
    uint4 nibbles(int quarter) const thread {
        const uint4 low = BITS < 4 ? line(quarter / 2) >> uint(quarter % 2 * 2) : line(quarter);
        return BITS == 3 ? (low & 0x33333333u) | (moved(line(2), quarter, 2) & 0xccccccccu) : low;
    }

    // Codes 4 * four and on, in the low bits of a byte each. Only for those below 8 bits.
    uint4 bytes(int four) const thread {
        const uint4 low = nibbles(four / 2) >> uint(four % 2 * 4);
        if (BITS <= 4)
            return low;
        const uint4 high =
            BITS == 5 ? moved(line(4), four, 4) : moved(line(4 + four / 4), four % 4 * 2, 4);
        return (low & 0x0f0f0f0fu) | (high & 0xf0f0f0f0u);
    }

    // Codes 8 * quarter and on, each divided by its code_factor.
    void unpack(int quarter, threadgroup const CodeTable &table, thread float4 *to) const thread {
        constexpr uint mask = 0x00010001u * ((1u << BITS % 8) - 1u);
        UNROLL for (int side = 0; side < 2; ++side, to += 4) {
            const int four = 2 * quarter + side;
            if (Codes == CODES_FP4) {
                // A sign and three more bits at the top of a half give the value times 2^-14.
                const uint4 signs = side ? line(quarter) : line(quarter) << 4u;
                const uint4 tops = (signs & 0xf0f0f0f0u) | (signs >> 3u & 0x0f0f0f0fu);
                split_halves(tops << 8u & 0x8e008e00u, to, 2);
                split_halves(tops & 0x8e008e00u, to + 1, 2);
            } else if (Codes == CODES_TABLE) {
                const uint4 offsets =
                    (side ? line(quarter) >> 2u : line(quarter) << 2u) & 0x3c3c3c3cu;
                UNROLL for (int i = 0; i < 16; ++i) {
                    to[i / 4][i % 4] = looked_up(table, byte_of(offsets[i % 4], i / 4));
                }
            } else if (BITS <= 4) {
                split_bytes(nibbles(quarter), mask << 4 * side, to);
            } else if (BITS < 8) {
                split_bytes(bytes(four), mask, to);
            } else if (Codes == CODES_8) {
                split_bytes(line(four), 0x00ff00ffu, to);
            } else if (Codes == CODES_F16) {
                UNROLL for (int i = 0; i < 2; ++i) split_halves(line(2 * four + i), to + 2 * i, 1);
            } else if (Codes == CODES_BF16) {
                UNROLL for (int i = 0; i < 2; ++i) {
                    const uint4 pairs = line(2 * four + i);
                    to[2 * i] = as_type<float4>(pairs << 16u);
                    to[2 * i + 1] = as_type<float4>(pairs & 0xffff0000u);
                }
            } else {
                UNROLL for (int i = 0; i < 4; ++i) to[i] = as_type<float4>(line(4 * four + i));
            }
        }
    }
};
