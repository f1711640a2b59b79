// The state as delta_scan holds it in registers, and how one chunk advances it.
#pragma once

#include "delta_chunks.h"

#define CHUNK_TILES (CHUNK / TILE)

template <typename Factor, int Width, int Parts>
struct ScanMemory {
    typedef ChunkShape<Factor, Width> Shape;

    uint4 panel[2 * CHUNK * (Shape::row_units + 1)];
    uint4 mix[Shape::mix_rows * (Shape::mix_row_units + 1)];
    float vectors[CHUNK_VECTORS * CHUNK];
    float shares[Parts > 1 ? 8 * CHUNK_THREADS : 1]; // a tile from each SIMD group
    TileProbe probe;
};

// The rows of k and q of the chunk in hand, for keys too wide for one panel.
template <typename Factor, int Width>
struct PanelSource {
    const device Factor *keys;
    const device Factor *queries;
    int tokens;
    uint index;

    void swap_in(constant DeltaChunkParams &p, threadgroup uint4 *panel, int first_column) const
        thread {
        PanelShare<Factor, Width> share;
        threadgroup_barrier(mem_flags::mem_threadgroup);
        share.fetch(p, keys, queries, first_column, tokens, index, false);
        share.deliver(panel, index);
        threadgroup_barrier(mem_flags::mem_threadgroup);
    }
};

// Bit 8 * t + i stands for element i of tile t.
inline void overwrite(thread Tile *x, uint marks, float value) {
    UNROLL for (int n = 0; n < 8 * CHUNK_TILES; ++n) {
        x[n / 8].e[n % 8] = (marks >> n & 1u) != 0u ? value : x[n / 8].e[n % 8];
    }
}

// What rounding to T takes from a tile.
template <typename T>
inline Tile rounded_off(Tile x) {
    UNROLL for (int i = 0; i < 8; ++i) x.e[i] -= nearest(T(0), x.e[i]);
    return x;
}

// A SIMD group's 16 columns of the state. Where registers are few, `Parts` groups share them, and
// each holds every such tile of keys. Registers cannot be indexed, so the loops over its tiles
// unroll Step of them, and rotate the rest into place.
template <typename Factor, int Width, int Parts, int Step, bool Matrix>
struct HeldState {
    typedef ChunkShape<Factor, Width> Shape;
    typedef typename Tiles<Factor, Matrix>::Factor Left;
    typedef ScanMemory<Factor, Width, Parts> Memory;
    enum { count = Width / TILE / Parts, span = Step * Parts * TILE };
    enum { rounds = sizeof(Left) < sizeof(Tile) }; // whether left factors lose bits

    Tiles<Factor, Matrix> tiles;
    Tile held[count];
    int first_key;

    template <int By>
    void rotate() thread {
        Tile moved[count];
        UNROLL for (int j = 0; j < count; ++j) moved[j] = held[(j + By) % count];
        UNROLL for (int j = 0; j < count; ++j) held[j] = moved[j];
    }

    // Both of these take the first Step tiles, whose columns of k start at `keys`.
    void read_span(thread Tile *recalled, thread Tile *output, Tile divisor,
                   const threadgroup Factor *keys) thread {
        const int stride = Shape::panel_stride;
        UNROLL for (int j = 0; j < Step; ++j) {
            const Left left = tiles.left(divided(held[j], divisor));
            UNROLL for (int t = 0; t < CHUNK_TILES; ++t) {
                const int of_k = (t * stride + j * Parts) * TILE, of_q = of_k + CHUNK * stride;
                tiles.multiply_add(recalled[t], left, tiles.right_transposed(keys + of_k, stride));
                tiles.multiply_add(output[t], left, tiles.right_transposed(keys + of_q, stride));
            }
        }
    }
    void add_span(float carry, const thread Tile *delta, Tile divisor,
                  const threadgroup Factor *keys) thread {
        const int stride = Shape::panel_stride;
        Left left[CHUNK_TILES];
        UNROLL for (int t = 0; t < CHUNK_TILES; ++t) left[t] = tiles.left(delta[t]);
        UNROLL for (int j = 0; j < Step; ++j) {
            const Tile before = times(held[j], carry);
            held[j] = first_term<Factor>(before);
            UNROLL for (int t = 0; t < CHUNK_TILES; ++t) {
                tiles.multiply_add(held[j], left[t],
                                   tiles.right(keys + (t * stride + j * Parts) * TILE, stride));
            }
            held[j] = total_of<Factor>(before, held[j], divisor);
        }
    }
    void update_span(float carry, const thread Tile *delta, Tile divisor, bool alike,
                     const threadgroup Factor *keys) thread {
        add_span(carry, delta, divisor, keys);
        if (rounds && alike) {
            const Tile rest[CHUNK_TILES] = {rounded_off<Factor>(delta[0]),
                                            rounded_off<Factor>(delta[1])};
            add_span(1.0f, rest, divisor, keys);
        }
    }

    // recalled = (K S)^T and output = (Q S)^T, both divided. It takes the panels in order.
    void read(constant DeltaChunkParams &p, thread Tile *recalled, thread Tile *output,
              Tile divisor, threadgroup uint4 *panel, PanelSource<Factor, Width> source) thread {
        const threadgroup Factor *keys = (const threadgroup Factor *)panel + first_key;
        UNROLL for (int t = 0; t < CHUNK_TILES; ++t) recalled[t] = output[t] = zero_tile();
        if (span == Width) {
            read_span(recalled, output, divisor, keys);
            return;
        }
        ROLLED for (int key = 0; key < Width; key += span) {
            if (key > 0 && key % Shape::panel_width == 0)
                source.swap_in(p, panel, key);
            read_span(recalled, output, divisor, keys + key % Shape::panel_width);
            rotate<Step>();
        }
    }

    // S = carry * S + divisor * K^T delta. It takes the panels in reverse, from the one that `read`
    // left.
    void update(constant DeltaChunkParams &p, float carry, const thread Tile *delta, Tile divisor,
                bool alike, threadgroup uint4 *panel, PanelSource<Factor, Width> source) thread {
        const threadgroup Factor *keys = (const threadgroup Factor *)panel + first_key;
        if (span == Width) {
            update_span(carry, delta, divisor, alike, keys);
            return;
        }
        ROLLED for (int end = Width; end > 0; end -= span) {
            if (end < Width && end % Shape::panel_width == 0)
                source.swap_in(p, panel, end - Shape::panel_width);
            rotate<count - Step>();
            update_span(carry, delta, divisor, alike, keys + (end - span) % Shape::panel_width);
        }
    }

    // Scales each token's column by its entry of a vector.
    void scale(thread Tile *x, const threadgroup float *entries) const thread {
        UNROLL for (int t = 0; t < CHUNK_TILES; ++t) {
            UNROLL for (int i = 0; i < 8; ++i) x[t].e[i] *= entries[t * TILE + tiles.column(i)];
        }
    }

    // sums += x lower^T, for a lower triangular matrix of the mix.
    void multiply_lower(thread Tile *sums, const thread Tile *x,
                        const threadgroup Factor *lower) const thread {
        const int stride = Shape::mix_stride;
        UNROLL for (int j = 0; j < CHUNK_TILES; ++j) {
            const Left left = tiles.left(x[j]);
            UNROLL for (int i = j; i < CHUNK_TILES; ++i) {
                tiles.multiply_add(sums[i], left,
                                   tiles.right_transposed(lower + (i * stride + j) * TILE, stride));
            }
        }
    }

    // The same for what rounding takes from x.
    void multiply_rest(thread Tile *sums, const thread Tile *x,
                       const threadgroup Factor *lower) const thread {
        const Tile rest[CHUNK_TILES] = {rounded_off<Factor>(x[0]), rounded_off<Factor>(x[1])};
        multiply_lower(sums, rest, lower);
    }

    // Gives each of the SIMD groups that share some columns the sum of their tiles.
    void add_parts(thread Tile *x, threadgroup Memory &memory, Place at) const thread {
        const uint first = at.simd / Parts * Parts * 32u + at.lane;
        UNROLL for (int t = 0; t < CHUNK_TILES && Parts > 1; ++t) {
            UNROLL for (int i = 0; i < 8; ++i) memory.shares[i * CHUNK_THREADS + at.index] =
                x[t].e[i];
            threadgroup_barrier(mem_flags::mem_threadgroup);
            x[t] = zero_tile();
            UNROLL for (int n = 0; n < 8 * Parts; ++n) {
                x[t].e[n % 8] += memory.shares[n % 8 * CHUNK_THREADS + n / 8 * 32 + first];
            }
            threadgroup_barrier(mem_flags::mem_threadgroup);
        }
    }

    // Marks, in each column of the state, the tokens from the first whose value is not finite.
    uint spoilt_tokens(const thread Tile *values) const thread {
        uint marks = 0u;
        Tile earlier = zero_tile();
        UNROLL for (int t = 0; t < CHUNK_TILES; ++t) {
            // A token counts for more than all the later ones of its tile together.
            Tile ranks, found;
            UNROLL for (int i = 0; i < 8; ++i) {
                ranks.e[i] = float(1 << (TILE - 1 - tiles.column(i)));
                found.e[i] = isfinite(values[t].e[i]) ? 0.0f : ranks.e[i];
            }
            found = tiles.row_sums(found);
            UNROLL for (int i = 0; i < 8; ++i) {
                marks |= uint(earlier.e[i] > 0.0f || found.e[i] >= ranks.e[i]) << (8 * t + i);
                earlier.e[i] += found.e[i];
            }
        }
        return marks;
    }

    // output += delta attend^T, by the second parts of both.
    void refine(thread Tile *output, const thread Tile *delta, const threadgroup Factor *mix) const
        thread {
        const int stride = Shape::mix_stride;
        UNROLL for (int j = 0; j < CHUNK_TILES; ++j) {
            UNROLL for (int i = j; i < CHUNK_TILES; ++i) {
                tiles.multiply_add(
                    output[i], tiles.left(delta[j]),
                    tiles.right_transposed(mix + second_part_at(i, j, stride), stride));
            }
        }
        if (rounds)
            multiply_rest(output, delta, mix);
    }

    // output += divisor * delta attend^T.
    void attend(thread Tile *output, const thread Tile *delta, Tile divisor, bool alike,
                const threadgroup Factor *mix) const thread {
        Tile sums[CHUNK_TILES] = {first_term<Factor>(output[0]), first_term<Factor>(output[1])};
        multiply_lower(sums, delta, mix);
        if (alike)
            refine(sums, delta, mix);
        UNROLL for (int t = 0; t < CHUNK_TILES; ++t) {
            output[t] = total_of<Factor>(output[t], sums[t], divisor);
        }
    }

    // Advances by the chunk in threadgroup memory. It uses up `values`.
    void advance(constant DeltaChunkParams &p, thread Tile *values, thread Tile *output,
                 threadgroup Memory &memory, PanelSource<Factor, Width> source, Place at) thread {
        const threadgroup Factor *mix = (const threadgroup Factor *)memory.mix;
        const threadgroup float *scalars = memory.vectors + SCALARS * CHUNK;
        Tile recalled[CHUNK_TILES], delta[CHUNK_TILES];
        const Tile state_divisor = row_divisors<Factor, count, Matrix>(tiles, held);
        read(p, recalled, output, state_divisor, memory.panel, source);
        UNROLL for (int t = 0; t < CHUNK_TILES; ++t) {
            recalled[t] = times(recalled[t], state_divisor);
            output[t] = times(output[t], state_divisor);
        }
        add_parts(recalled, memory, at);
        add_parts(output, memory, at);
        float probes[CHUNK_TILES] = {0.0f, 0.0f};
        UNROLL for (int t = 0; t < CHUNK_TILES; ++t) {
            UNROLL for (int i = 0; i < 8; ++i) {
                const float read_k = memory.vectors[READ_K * CHUNK + t * TILE + tiles.column(i)];
                values[t].e[i] = fma(-read_k, recalled[t].e[i], values[t].e[i]);
                probes[t] += values[t].e[i];
            }
            delta[t] = zero_tile();
        }
        scale(output, memory.vectors + READ_Q * CHUNK);

        // A value that is not finite would reach earlier tokens, as 0 times itself. So it and those
        // after it are left out of the triangular products, and their results made NaN.
        uint marks = 0u;
        if (simd_any(!isfinite(probes[0] + probes[1]))) {
            marks = spoilt_tokens(values);
            overwrite(values, marks, 0.0f);
        }
        const Tile value_divisor = row_divisors<Factor, CHUNK_TILES, Matrix>(tiles, values);
        UNROLL for (int t = 0; t < CHUNK_TILES; ++t) values[t] = divided(values[t], value_divisor);
        const Tile divisor = times(value_divisor, scalars[SOLVE_DIVISOR]);
        UNROLL for (int part = Shape::solve_parts; part > 0; --part) {
            multiply_lower(delta, values, mix + part * CHUNK * Shape::mix_stride);
        }
        const bool alike = sizeof(Factor) == 2 && scalars[ALIKE] != 0.0f;
        if (rounds && alike)
            multiply_rest(delta, values, mix + CHUNK * Shape::mix_stride);
        if (marks != 0u)
            overwrite(delta, marks, 0.0f);
        attend(output, delta, times(divisor, scalars[ATTEND_DIVISOR]), alike, mix);
        if (marks != 0u) {
            overwrite(output, marks, NAN);
            overwrite(delta, marks, NAN);
        }
        scale(delta, memory.vectors + TO_END * CHUNK);
        update(p, scalars[CARRY], delta, times(divisor, scalars[TO_END_DIVISOR]), alike,
               memory.panel, source);
    }
};
