// Walks a sequence's chunks: see delta_chunks.h. Everything is held transposed, so that a SIMD
// group owns 16 columns of one head's state, and each product's result is the next one's left
// factor without leaving registers. The SIMD groups of a threadgroup share only the right factors.
#include "delta_held.h"
#include "delta_values.h"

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
    template <typename Memory>
    void deliver(constant DeltaChunkParams &p, threadgroup Memory &memory, thread Tile *values,
                 int tokens, uint index) thread {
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

// With Ahead, a chunk's inputs are fetched into registers while the one before is multiplied.
template <typename T, typename Factor, int Width, int Parts, int Step, bool Matrix, bool Ahead,
          bool Paired>
KERNEL void delta_scan(constant DeltaChunkParams &p, const device Factor *queries,
                       const device Factor *keys, const device T *v, const device float *state,
                       const device int *offsets, const device int *lengths,
                       const device int *slots, const device int *fresh, const device int *keep,
                       const device uint4 *mixes, const device float *vectors,
                       device float *state_out, device T *o,
                       threadgroup ScanMemory<Factor, Width, Parts> &memory, Place at) {
    constant DeltaRuleParams &rule = p.rule;
    const int head = int(at.group.y);
    const Sequence sequence = sequence_at(rule.batch, offsets, lengths, slots, fresh, keep,
                                          int(at.group.x), int(at.lane));
    if (sequence.length < rule.chunked_from)
        return;
    const Chunks chunks = chunks_of(rule, sequence);
    const int save_before = writes_state(sequence, rule.in_place != 0) ? chunks.kept_count : -1;

    HeldState<Factor, Width, Parts, Step, Matrix> running;
    running.tiles.start(memory.probe, at);
    const int first_key = running.first_key = int(at.simd % Parts) * TILE;
    const int first_value = int((at.group.z * (CHUNK_THREADS / 32) + at.simd) / Parts) * TILE;
    const Columns columns = columns_of(running.tiles, rule.value_dim - first_value);

    StateWalk reading = state_walk(rule.state, sequence.slot, head, first_value, first_key, columns,
                                   sequence.fresh ? 0 : rule.key_dim);
    StateWalk writing = state_walk(rule.state_out, sequence.slot, head, first_value, first_key,
                                   columns, rule.key_dim);
    reading.load<Width / TILE / Parts, Parts>(running.held, rule.in_place ? state_out : state,
                                              rule.state);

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
            writing.save<Width / TILE / Parts, Parts>(state_out, rule.state_out, running.held);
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
        running.advance(p, values, output, memory, source, at);
        store_outputs<T, Paired>(o, rule.o.stride[1], output, columns,
                                 rule.outputs && first_key == 0 ? tokens : 0);
        o += span_of(tokens, rule.o.stride[1], Paired);
    }
}
