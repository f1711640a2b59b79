// Walks a sequence's chunks: see delta_chunks.h. Everything is held transposed, so that a SIMD
// group owns 16 columns of one head's state, and each product's result is the next one's left
// factor without leaving registers. The SIMD groups of a threadgroup share only the right factors.
#include "delta_chunks.h"
#include "delta_values.h"

#define CHUNK_TILES (CHUNK / TILE)

template <typename Factor, int Width>
struct ScanMemory {
    typedef ChunkShape<Factor, Width> Shape;

    uint4 panel[2 * CHUNK * (Shape::row_units + 1)];
    uint4 mix[Shape::mix_rows * (Shape::mix_row_units + 1)];
    float vectors[CHUNK_VECTORS * CHUNK];
    TileProbe probe;
};

// One thread's share of a chunk's inputs, and where they come from.
template <typename T, typename Factor, int Width, bool Paired>
struct Feed {
    typedef ChunkShape<Factor, Width> Shape;
    static_assert(CHUNK_VECTORS * CHUNK == CHUNK_THREADS, "each thread moves one vector entry");

    const device Factor *keys;
    const device Factor *queries;
    const device T *v;
    const device uint4 *mixes;
    const device float *vectors;

    PanelShare<Factor, Width> panel;
    ValueShare<T, Paired> pairs;
    uint4 mix[Shape::mix_units / CHUNK_THREADS];
    float entry;

    void fetch(constant DeltaChunkParams &p, int tokens, Columns columns, uint index) thread {
        if (tokens == CHUNK && columns.count >= TILE && p.rule.key_dim >= Shape::panel_width) {
            pairs.fetch(v, p.rule.v.stride[1], columns, tokens, true);
            panel.fetch(p, keys, queries, 0, tokens, index, true);
        } else {
            pairs.fetch(v, p.rule.v.stride[1], columns, tokens, false);
            panel.fetch(p, keys, queries, 0, tokens, index, false);
        }
        UNROLL for (int i = 0; i < Shape::mix_units / CHUNK_THREADS; ++i) {
            mix[i] = mixes[i * CHUNK_THREADS];
        }
        entry = *vectors;
    }

    // Hands over what was fetched, and moves on to the next chunk.
    void deliver(constant DeltaChunkParams &p, threadgroup ScanMemory<Factor, Width> &memory,
                 thread Tile *values, int tokens, uint index) thread {
        panel.deliver(memory.panel, index);
        threadgroup uint4 *to = memory.mix + index + index / Shape::mix_row_units;
        UNROLL for (int i = 0; i < Shape::mix_units / CHUNK_THREADS; ++i) {
            to[i * (CHUNK_THREADS + CHUNK_THREADS / Shape::mix_row_units)] = mix[i];
        }
        memory.vectors[index] = entry;
        pairs.unpack(values);
        keys += uint(tokens) * uint(p.keys.stride[1]);
        queries += uint(tokens) * uint(p.queries.stride[1]);
        v += span_of(tokens, p.rule.v.stride[1], Paired);
        mixes += p.rule.value_heads * Shape::mix_units;
        vectors += p.rule.value_heads * CHUNK_THREADS;
    }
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
        share.fetch(p, keys, queries, first_column, tokens, index, false);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        share.deliver(panel, index);
        threadgroup_barrier(mem_flags::mem_threadgroup);
    }
};

// A SIMD group's 16 columns of the state. Registers cannot be indexed, so the loops over its tiles
// unroll Step of them, and rotate the rest into place.
template <typename Factor, int Width, int Step, bool Matrix>
struct HeldState {
    typedef ChunkShape<Factor, Width> Shape;
    typedef typename Tiles<Factor, Matrix>::Factor Left;
    enum { count = Width / TILE, span = Step * TILE };

    Tiles<Factor, Matrix> tiles;
    Tile held[count];

    template <int By>
    void rotate() thread {
        Tile moved[count];
        UNROLL for (int j = 0; j < count; ++j) moved[j] = held[(j + By) % count];
        UNROLL for (int j = 0; j < count; ++j) held[j] = moved[j];
    }

    // Both of these take the first Step tiles, whose columns of k start at `keys`.
    void read_span(thread Tile *recalled, thread Tile *output, const threadgroup Factor *keys)
        thread {
        const int stride = Shape::panel_stride;
        UNROLL for (int j = 0; j < Step; ++j) {
            const Left left = tiles.left(held[j]);
            UNROLL for (int t = 0; t < CHUNK_TILES; ++t) {
                const int of_k = (t * stride + j) * TILE, of_q = of_k + CHUNK * stride;
                tiles.multiply_add(recalled[t], left, tiles.right_transposed(keys + of_k, stride));
                tiles.multiply_add(output[t], left, tiles.right_transposed(keys + of_q, stride));
            }
        }
    }
    void update_span(float carry, const thread Left *delta, const threadgroup Factor *keys) thread {
        const int stride = Shape::panel_stride;
        UNROLL for (int j = 0; j < Step; ++j) {
            UNROLL for (int i = 0; i < 8; ++i) held[j].e[i] *= carry;
            UNROLL for (int t = 0; t < CHUNK_TILES; ++t) {
                tiles.multiply_add(held[j], delta[t],
                                   tiles.right(keys + (t * stride + j) * TILE, stride));
            }
        }
    }

    // recalled = (K S)^T and output = (Q S)^T. It takes the panels in order, from the first.
    void read(constant DeltaChunkParams &p, thread Tile *recalled, thread Tile *output,
              threadgroup uint4 *panel, PanelSource<Factor, Width> source) thread {
        const threadgroup Factor *keys = (const threadgroup Factor *)panel;
        UNROLL for (int t = 0; t < CHUNK_TILES; ++t) recalled[t] = output[t] = zero_tile();
        if (span == Width) {
            read_span(recalled, output, keys);
            return;
        }
        ROLLED for (int key = 0; key < Width; key += span) {
            if (key > 0 && key % Shape::panel_width == 0)
                source.swap_in(p, panel, key);
            read_span(recalled, output, keys + key % Shape::panel_width);
            rotate<Step>();
        }
    }

    // S = carry * S + K^T delta. It takes the panels in reverse, from the one that `read` left.
    void update(constant DeltaChunkParams &p, float carry, const thread Tile *delta,
                threadgroup uint4 *panel, PanelSource<Factor, Width> source) thread {
        const threadgroup Factor *keys = (const threadgroup Factor *)panel;
        Left left[CHUNK_TILES];
        UNROLL for (int t = 0; t < CHUNK_TILES; ++t) left[t] = tiles.left(delta[t]);
        if (span == Width) {
            update_span(carry, left, keys);
            return;
        }
        ROLLED for (int end = Width; end > 0; end -= span) {
            if (end < Width && end % Shape::panel_width == 0)
                source.swap_in(p, panel, end - Shape::panel_width);
            rotate<count - Step>();
            update_span(carry, left, keys + (end - span) % Shape::panel_width);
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

    // Advances by the chunk in threadgroup memory. It uses up `values`.
    void advance(constant DeltaChunkParams &p, thread Tile *values, thread Tile *output,
                 threadgroup ScanMemory<Factor, Width> &memory, PanelSource<Factor, Width> source)
        thread {
        const threadgroup Factor *mix = (const threadgroup Factor *)memory.mix;
        Tile recalled[CHUNK_TILES], delta[CHUNK_TILES];
        read(p, recalled, output, memory.panel, source);
        UNROLL for (int t = 0; t < CHUNK_TILES; ++t) {
            UNROLL for (int i = 0; i < 8; ++i) {
                const float read_k = memory.vectors[READ_K * CHUNK + t * TILE + tiles.column(i)];
                values[t].e[i] = fma(-read_k, recalled[t].e[i], values[t].e[i]);
            }
            delta[t] = zero_tile();
        }
        UNROLL for (int part = Shape::solve_parts; part > 0; --part) {
            multiply_lower(delta, values, mix + part * CHUNK * Shape::mix_stride);
        }
        scale(output, memory.vectors + READ_Q * CHUNK);
        multiply_lower(output, delta, mix);
        scale(delta, memory.vectors + TO_END * CHUNK);
        update(p, memory.vectors[CARRY * CHUNK], delta, memory.panel, source);
    }
};

// With Ahead, a chunk's inputs are fetched into registers while the one before is multiplied.
template <typename T, typename Factor, int Width, int Step, bool Matrix, bool Ahead, bool Paired>
KERNEL void delta_scan(constant DeltaChunkParams &p, const device Factor *queries,
                       const device Factor *keys, const device T *v, const device float *state,
                       const device int *offsets, const device int *lengths,
                       const device int *slots, const device int *fresh, const device int *keep,
                       const device uint4 *mixes, const device float *vectors,
                       device float *state_out, device T *o,
                       threadgroup ScanMemory<Factor, Width> &memory, Place at) {
    constant DeltaRuleParams &rule = p.rule;
    const int head = int(at.group.y);
    const Sequence sequence = sequence_at(rule.batch, offsets, lengths, slots, fresh, keep,
                                          int(at.group.x), int(at.lane));
    if (sequence.length < rule.chunked_from)
        return;
    const Chunks chunks = chunks_of(rule, sequence);
    const int save_before = writes_state(sequence, rule.in_place != 0) ? chunks.kept_count : -1;

    HeldState<Factor, Width, Step, Matrix> running;
    running.tiles.start(memory.probe, at);
    const int first_value = int(at.group.z * (CHUNK_THREADS / 32) + at.simd) * TILE;
    const Columns columns = columns_of(running.tiles, rule.value_dim - first_value);

    StateWalk reading = state_walk(rule.state, sequence.slot, head, first_value, columns,
                                   sequence.fresh ? 0 : rule.key_dim);
    StateWalk writing =
        state_walk(rule.state_out, sequence.slot, head, first_value, columns, rule.key_dim);
    reading.load<Width / TILE>(running.held, rule.in_place ? state_out : state, rule.state);

    const int key_head = key_head_of(head, rule.key_heads, rule.value_heads, rule.tiled != 0);
    const long entry =
        long(first_record(p, int(at.group.x), sequence.start)) * rule.value_heads + head;
    if (rule.outputs)
        o += place_of(rule.o, sequence.row, sequence.start, head) + first_value;
    Feed<T, Factor, Width, Paired> feed;
    feed.keys = keys + place_of(p.keys, sequence.row, sequence.start, key_head);
    feed.queries = queries + place_of(p.queries, sequence.row, sequence.start, key_head);
    feed.v = v + place_of(rule.v, sequence.row, sequence.start, head) + first_value;
    feed.mixes = mixes + entry * ChunkShape<Factor, Width>::mix_units + at.index;
    feed.vectors = vectors + entry * CHUNK_THREADS + at.index;

    if (Ahead && chunks.count > 0)
        feed.fetch(p, chunks.size(0), columns, at.index);
    ROLLED for (int chunk = 0;; ++chunk) {
        if (chunk == save_before)
            writing.save<Width / TILE>(state_out, rule.state_out, running.held);
        if (chunk == chunks.count)
            break;
        const int tokens = chunks.size(chunk);
        const PanelSource<Factor, Width> source = {feed.keys, feed.queries, tokens, at.index};
        Tile values[CHUNK_TILES], output[CHUNK_TILES];
        if (!Ahead)
            feed.fetch(p, tokens, columns, at.index);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        feed.deliver(p, memory, values, tokens, at.index);
        // The branch also stops the compiler from sinking these loads among the products.
        if (Ahead && chunk + 1 < chunks.count)
            feed.fetch(p, chunks.size(chunk + 1), columns, at.index);
        threadgroup_barrier(mem_flags::mem_threadgroup);
        running.advance(p, values, output, memory, source);
        store_outputs<T, Paired>(o, rule.o.stride[1], output, columns, rule.outputs ? tokens : 0);
        o += span_of(tokens, rule.o.stride[1], Paired);
    }
}
