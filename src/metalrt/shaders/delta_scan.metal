// Walks a sequence's chunks: see delta_chunks.h. Everything is held transposed, so that a SIMD
// group owns 16 columns of one head's state, and each product's result is the next one's left
// factor without leaving registers. The SIMD groups of a threadgroup share only the chunk's record.
#include "delta_chunks.h"
#include "delta_values.h"

#define CHUNK_TILES (CHUNK / TILE)

template <typename Factor, int Width>
struct ScanMemory {
    uint4 panel[2 * CHUNK * (ChunkShape<Factor, Width>::row_units + 1)];
    uint4 mix[ChunkShape<Factor, Width>::mix_rows * (ChunkShape<Factor, Width>::mix_row_units + 1)];
    float vectors[CHUNK_VECTORS * CHUNK];
    TileProbe probe;
};

// One thread's share of Units units, on their way to padded rows of threadgroup memory.
template <int Units, int RowUnits, int Threads>
struct Transfer {
    uint4 held[Units / Threads];

    void fetch(const device uint4 *from, int index) {
        UNROLL for (int i = 0; i < Units / Threads; ++i) held[i] = from[i * Threads + index];
    }
    void deliver(threadgroup uint4 *to, int index) const {
        UNROLL for (int i = 0; i < Units / Threads; ++i) {
            to[i * (Threads + Threads / RowUnits) + index + index / RowUnits] = held[i];
        }
    }
};

// One thread's share of what a chunk needs first.
template <typename T, typename Factor, int Width, int Threads>
struct Inputs {
    typedef ChunkShape<Factor, Width> Shape;

    Transfer<Shape::panel_units, Shape::row_units, Threads> panel;
    Transfer<Shape::mix_units, Shape::mix_row_units, Threads> mix;
    float vectors[CHUNK_VECTORS * CHUNK / Threads];
    Pair<T> values[8];

    void fetch_record(const device uint4 *panels, const device uint4 *mixes,
                      const device float *entries, int index) {
        panel.fetch(panels, index);
        mix.fetch(mixes, index);
        UNROLL for (int i = 0; i < CHUNK_VECTORS * CHUNK / Threads; ++i) {
            vectors[i] = entries[i * Threads + index];
        }
    }
    void deliver(threadgroup ScanMemory<Factor, Width> &memory, int index) const {
        threadgroup_barrier(mem_flags::mem_threadgroup);
        panel.deliver(memory.panel, index);
        mix.deliver(memory.mix, index);
        UNROLL for (int i = 0; i < CHUNK_VECTORS * CHUNK / Threads; ++i) {
            memory.vectors[i * Threads + index] = vectors[i];
        }
        threadgroup_barrier(mem_flags::mem_threadgroup);
    }
};

// Replaces the panel in threadgroup memory, for keys too wide to fit there at once.
template <typename Shape, int Threads>
inline void swap_panel(threadgroup uint4 *to, const device uint4 *from, int index) {
    Transfer<Shape::panel_units, Shape::row_units, Threads> panel;
    panel.fetch(from, index);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    panel.deliver(to, index);
    threadgroup_barrier(mem_flags::mem_threadgroup);
}

// The entry of a vector that belongs to element i of a chunk's tile t.
template <typename Unit>
inline float entry_of(Unit tiles, const threadgroup float *vectors, int which, int t, int i) {
    return vectors[which * CHUNK + t * TILE + tiles.column(i)];
}

// sums += factors * lower^T, for a lower triangular [CHUNK, CHUNK] matrix.
template <typename Unit, typename Factor>
inline void multiply_lower(Unit tiles, thread Tile *sums, const thread Tile *factors,
                           const threadgroup Factor *lower, int stride) {
    UNROLL for (int j = 0; j < CHUNK_TILES; ++j) {
        UNROLL for (int i = j; i < CHUNK_TILES; ++i) {
            tiles.multiply_add(sums[i], tiles.left(factors[j]),
                               tiles.right_transposed(lower + (i * stride + j) * TILE, stride));
        }
    }
}

// With Ahead, a chunk's operands are fetched into registers while the one before is multiplied.
template <typename T, typename Factor, int Width, int Threads, bool Matrix, bool Ahead>
KERNEL void delta_scan(constant DeltaChunkParams &p, const device T *v, const device float *state,
                       const device int *offsets, const device int *lengths,
                       const device int *slots, const device int *fresh, const device int *keep,
                       const device uint4 *panels, const device uint4 *mixes,
                       const device float *vectors, device float *state_out, device T *o,
                       threadgroup ScanMemory<Factor, Width> &memory, Place at) {
    typedef ChunkShape<Factor, Width> Shape;
    typedef typename Tiles<Factor, Matrix>::Factor Left;
    const int key_tiles = Width / TILE, panel_tiles = Shape::panel_width / TILE;
    constant DeltaRuleParams &rule = p.rule;
    const int head = int(at.group.y), index = int(at.index);

    const Sequence sequence = sequence_at(rule.batch, offsets, lengths, slots, fresh, keep,
                                          int(at.group.x), int(at.lane));
    if (sequence.length < rule.chunked_from)
        return;
    const Chunks chunks = chunks_of(rule, sequence);
    const bool saves = writes_state(sequence, rule.in_place != 0);

    Tiles<Factor, Matrix> tiles;
    tiles.start(memory.probe, at);
    const int first_value = (int(at.group.z) * (Threads / 32) + int(at.simd)) * TILE;
    const int values = rule.value_dim - first_value;
    const bool whole = p.paired && values >= TILE;
    const PairPlaces places = {{tiles.column(0), tiles.column(1)},
                               {value_of_row(tiles.row(0)), value_of_row(tiles.row(1))}};

    const long record = first_record(p, int(at.group.x), sequence.start);
    const int key_head = key_head_of(head, rule.key_heads, rule.value_heads, rule.tiled != 0);
    panels += (record * rule.key_heads + key_head) * (Shape::panels * Shape::panel_units);
    mixes += (record * rule.value_heads + head) * Shape::mix_units;
    vectors += (record * rule.value_heads + head) * (CHUNK_VECTORS * CHUNK);
    const long v_start = sequence.row * rule.v.stride[0] + sequence.start * rule.v.stride[1] +
                         head * rule.v.stride[2] + first_value;
    const long o_start = sequence.row * rule.o.stride[0] + sequence.start * rule.o.stride[1] +
                         head * rule.o.stride[2] + first_value;

    Tile held[key_tiles];
    StateWalk reading = state_walk(rule.state, sequence.slot, head, first_value, places,
                                   rule.key_dim, sequence.fresh ? 0 : values);
    reading.load<key_tiles>(held, rule.in_place ? state_out : state, rule.state);
    StateWalk writing =
        state_walk(rule.state_out, sequence.slot, head, first_value, places, rule.key_dim, values);

    const threadgroup Factor *keys = (const threadgroup Factor *)memory.panel;
    const threadgroup Factor *queries = keys + CHUNK * Shape::panel_stride;
    const threadgroup Factor *attend = (const threadgroup Factor *)memory.mix;
    const int stride = Shape::panel_stride;
    const long panels_step = long(rule.key_heads) * (Shape::panels * Shape::panel_units);
    const long mixes_step = long(rule.value_heads) * Shape::mix_units;
    const long vectors_step = long(rule.value_heads) * (CHUNK_VECTORS * CHUNK);

    Inputs<T, Factor, Width, Threads> inputs;
    if (Ahead && chunks.count > 0) {
        inputs.fetch_record(panels, mixes, vectors, index);
        fetch_values(inputs.values, v + v_start, rule.v.stride[1], places, chunks.size(0), values,
                     whole);
    }
    ROLLED for (int chunk = 0;; ++chunk) {
        if (chunk == chunks.kept_count && saves)
            writing.save<key_tiles>(state_out, rule.state_out, held);
        if (chunk == chunks.count)
            break;

        Tile residual[CHUNK_TILES];
        if (Ahead) {
            inputs.deliver(memory, index);
            unpack_values(residual, inputs.values);
        }
        const int wanted = chunk + (Ahead ? 1 : 0);
        if (wanted < chunks.count) {
            inputs.fetch_record(panels + wanted * panels_step, mixes + wanted * mixes_step,
                                vectors + wanted * vectors_step, index);
            fetch_values(inputs.values, v + v_start + chunks.start(wanted) * rule.v.stride[1],
                         rule.v.stride[1], places, chunks.size(wanted), values, whole);
        }
        if (!Ahead) {
            inputs.deliver(memory, index);
            unpack_values(residual, inputs.values);
        }

        Tile recalled[CHUNK_TILES], output[CHUNK_TILES], delta[CHUNK_TILES];
        UNROLL for (int t = 0; t < CHUNK_TILES; ++t) recalled[t] = output[t] = delta[t] =
            zero_tile();
        const device uint4 *own_panels = panels + chunk * panels_step;
        UNROLL for (int j = 0; j < key_tiles; ++j) {
            if (j > 0 && j % panel_tiles == 0)
                swap_panel<Shape, Threads>(
                    memory.panel, own_panels + j / panel_tiles * Shape::panel_units, index);
            const Left left = tiles.left(held[j]);
            UNROLL for (int t = 0; t < CHUNK_TILES; ++t) {
                const int corner = (t * stride + j % panel_tiles) * TILE;
                tiles.multiply_add(recalled[t], left,
                                   tiles.right_transposed(keys + corner, stride));
                tiles.multiply_add(output[t], left,
                                   tiles.right_transposed(queries + corner, stride));
            }
        }
        UNROLL for (int t = 0; t < CHUNK_TILES; ++t) {
            UNROLL for (int i = 0; i < 8; ++i) {
                const float read_k = entry_of(tiles, memory.vectors, READ_K, t, i);
                residual[t].e[i] = fma(-read_k, recalled[t].e[i], residual[t].e[i]);
                output[t].e[i] *= entry_of(tiles, memory.vectors, READ_Q, t, i);
            }
        }
        UNROLL for (int part = Shape::solve_parts; part > 0; --part) {
            multiply_lower(tiles, delta, residual, attend + part * CHUNK * Shape::mix_stride,
                           Shape::mix_stride);
        }
        multiply_lower(tiles, output, delta, attend, Shape::mix_stride);

        Left update[CHUNK_TILES];
        UNROLL for (int t = 0; t < CHUNK_TILES; ++t) {
            UNROLL for (int i = 0; i < 8; ++i) delta[t].e[i] *=
                entry_of(tiles, memory.vectors, TO_END, t, i);
            update[t] = tiles.left(delta[t]);
        }
        const float carry = memory.vectors[CARRY * CHUNK];
        UNROLL for (int j = key_tiles - 1; j >= 0; --j) {
            if (j < key_tiles - 1 && (j + 1) % panel_tiles == 0)
                swap_panel<Shape, Threads>(
                    memory.panel, own_panels + j / panel_tiles * Shape::panel_units, index);
            UNROLL for (int i = 0; i < 8; ++i) held[j].e[i] *= carry;
            UNROLL for (int t = 0; t < CHUNK_TILES; ++t) {
                const int corner = (t * stride + j % panel_tiles) * TILE;
                tiles.multiply_add(held[j], update[t], tiles.right(keys + corner, stride));
            }
        }
        if (rule.outputs)
            store_outputs(o + o_start + chunks.start(chunk) * rule.o.stride[1], rule.o.stride[1],
                          output, places, chunks.size(chunk), values, whole);
    }
}
