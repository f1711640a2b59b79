// Takes sequences through the delta rule, block by block, for the op and for the fused layer.
//
// A part of the work is one sequence, and a team of value heads that share a key head. The op and
// the layer differ only in their Source, which is made for each part and supplies its tokens:
//
//     Source(call, team, arena)      takes its scratch from the arena
//     begin()                        before the first block
//     load_keys(block, first)        fills k, and q if there are outputs
//     load_gates(first, n, g, beta)  fills [head of the team][token]
//     load_values(block, first, h)   fills v, for the team's head h
//     store_outputs(block, first, h) takes o
//     expect(ahead, first, n, h)     queues the rows that those will touch, and some of q and k
//     end()                          after the last block, also when there was none
#pragma once

#include "chunked.h"
#include "recurrent.h"
#include "sequences.h"

constexpr int MAX_TEAM = 4;
// Left to choose, a shorter sequence is stepped: copying its state in and out would cost more.
constexpr int CHUNKS_PAY_FROM = 2 * BLOCK;

struct Rule {
    int key_heads, value_heads, key_dim, value_dim;
    bool tiled, in_place, outputs;
    float scale;
    int chunked_from;
    const Operand &state_layout, &target_layout;
    const float *state;
    float *target;

    // The fields that DeltaRuleParams and LayerParams have in common.
    template <typename Params>
    Rule(const Params &p, const float *state, float *target)
        : key_heads(p.key_heads), value_heads(p.value_heads), key_dim(p.key_dim),
          value_dim(p.value_dim), tiled(p.tiled), in_place(p.in_place), outputs(p.outputs),
          scale(p.scale), chunked_from(p.chunked_from > BLOCK ? max(p.chunked_from, CHUNKS_PAY_FROM)
                                                              : p.chunked_from),
          state_layout(p.state), target_layout(p.state_out), state(state), target(target) {}

    int64_t value_pitch() const { return round_up(value_dim, VALUE_GRAIN) + 16; }
    bool keys_inner() const { return has_keys_inner(state_layout, value_dim); }
    Grid input(int slot, int head) const {
        return grid_of(state, state_layout, slot, 2, 3).moved(head * state_layout.stride[1]);
    }
    Grid output(int slot, int head) const {
        return grid_of(target, target_layout, slot, 2, 3).moved(head * target_layout.stride[1]);
    }
};

struct Team {
    Sequence sequence;
    int key_head, first_head, head_step, size;
    bool leads; // it is the first team of its key head

    int head(int h) const { return first_head + h * head_step; }
};

// How a call divides into teams. Larger ones share more work, but every thread needs several.
struct Teams {
    const Rule &rule;
    const Sequences &sequences;
    int size, per_key;
    int64_t count;

    Teams(const Rule &rule, const Sequences &sequences, int64_t sequence_count, int threads)
        : rule(rule), sequences(sequences) {
        const int group = rule.value_heads / rule.key_heads;
        const auto evenly_shared = [&](int teams) {
            return round_up(teams, threads) * 8 <= teams * 9 || sequence_count >= 2 * threads;
        };
        size = min(group, MAX_TEAM);
        while (size > 1 && (group % size || !evenly_shared(rule.value_heads / size)))
            --size;
        per_key = group / size;
        count = sequence_count * rule.key_heads * per_key;
    }

    Team operator[](int64_t part) const {
        const int per_sequence = rule.key_heads * per_key, index = int(part % per_sequence);
        const int key_head = index / per_key, member = index % per_key * size;
        const int first = rule.tiled ? key_head + member * rule.key_heads : index * size;
        const int step = rule.tiled ? rule.key_heads : 1;
        return {sequences[part / per_sequence], key_head, first, step, size, member == 0};
    }
};

// One thread's working memory, and its way through the parts.
class Worker {
  public:
    Worker(Arena &arena, const Rule &rule, int team_size)
        : rule(rule), stepper(arena, rule.key_dim, rule.value_dim, rule.keys_inner()),
          state_floats(round_up(rule.key_dim, LANES) * round_up(rule.value_dim, VALUE_GRAIN)) {
        const int64_t pitch = rule.value_pitch();
        float *k = arena.take<float>(2 * BLOCK * KEY_PITCH);
        float *q = rule.outputs ? k + BLOCK * KEY_PITCH : k;
        float *v = arena.take<float>(BLOCK * pitch), *o = arena.take<float>(BLOCK * pitch);
        block = {0, rule.key_dim, rule.value_dim, pitch, rule.outputs, rule.scale, k, q, v,
                 o, nullptr,      nullptr};
        projected = arena.take<float>(2 * BLOCK * pitch);
        overlaps = arena.take<Overlaps>(1);
        copies = arena.take<float>(team_size * state_floats);
    }

    template <typename Source>
    void run(const Team &team, const Source &source) {
        const Sequence &sequence = team.sequence;
        const int total = rule.outputs ? sequence.length : sequence.kept;
        if (total == 0 && !writes_state(sequence, rule.in_place))
            return;
        const bool chunked = sequence.length >= rule.chunked_from;
        for (int h = 0; h < team.size; ++h)
            begin_head(team, h, chunked);
        if (total > 0)
            source.begin();
        for (int first = 0; first < total; first += block.tokens) {
            // A block ends where the state is kept.
            block.tokens = min(BLOCK, (first < sequence.kept ? sequence.kept : total) - first);
            source.load_gates(first, block.tokens, decay, beta);
            for (int i = 0; i < team.size * block.tokens; i += LANES)
                store(decay + i, exp(load(decay + i)));
            source.load_keys(block, first);
            if (chunked)
                overlaps->compute(block);
            for (int h = 0; h < team.size; ++h) {
                block.decay = decay + h * block.tokens;
                block.beta = beta + h * block.tokens;
                source.load_values(block, first, h);
                if (chunked) {
                    Lookahead ahead;
                    const int next = first + block.tokens;
                    source.expect(ahead, next, min(BLOCK, total - next), h);
                    chunk_head(team, h, first, total, ahead);
                } else {
                    step_head(team, h, first, total);
                }
                if (rule.outputs)
                    source.store_outputs(block, first, h);
            }
        }
    }

    void finish() { stepper.finish(); }

  private:
    Panels panels(int h) const { return {copies + h * state_floats, rule.key_dim, rule.value_dim}; }

    // The working copy that is stepped when the caller's array cannot be.
    Lines lines(int h) const {
        const int length = rule.keys_inner() ? rule.key_dim : rule.value_dim;
        return {copies + h * state_floats, round_up(length, LANES)};
    }

    void write_lines(int h, const Grid &head) {
        stepper.finish();
        if (rule.keys_inner())
            store_rows(head.transposed(), rule.value_dim, rule.key_dim, lines(h).data,
                       lines(h).pitch);
        else
            store_rows(head, rule.key_dim, rule.value_dim, lines(h).data, lines(h).pitch);
    }

    void begin_head(const Team &team, int h, bool chunked) {
        const Sequence &sequence = team.sequence;
        const Grid input = rule.input(sequence.slot, team.head(h));
        const bool unchanged = sequence.kept == 0 && writes_state(sequence, rule.in_place);
        current[h] = sequence.fresh ? lines(h) : lines_of(input, rule.keys_inner());
        if (!sequence.fresh && !chunked && !unchanged)
            return;
        stepper.finish();
        if (sequence.fresh)
            __builtin_memset(panels(h).data, 0, state_floats * sizeof(float));
        else
            panels(h).read(input);
        if (unchanged)
            panels(h).write(rule.output(sequence.slot, team.head(h)));
    }

    void chunk_head(const Team &team, int h, int first, int total, Lookahead &ahead) {
        const int end = first + block.tokens;
        const bool keeps = end == team.sequence.kept;
        chunk_block(block, *overlaps, panels(h), projected, keeps || end < total, ahead);
        if (keeps)
            panels(h).write(rule.output(team.sequence.slot, team.head(h)));
    }

    // Kept tokens update the caller's array where it lies, so a step reads and writes it once.
    void step_head(const Team &team, int h, int first, int total) {
        const int kept = team.sequence.kept;
        const Grid output = rule.output(team.sequence.slot, team.head(h));
        const bool direct = has_keys_inner(rule.target_layout, rule.value_dim) == rule.keys_inner();
        for (int t = 0; t < block.tokens; ++t) {
            const bool needed = first < kept || first + t + 1 < total;
            const Lines to = first < kept && direct ? lines_of(output, rule.keys_inner())
                             : needed               ? lines(h)
                                                    : Lines{};
            stepper.step(block, t, current[h], to);
            current[h] = to;
        }
        if (!direct && first + block.tokens == kept)
            write_lines(h, output);
    }

    const Rule &rule;
    Stepper stepper;
    const int64_t state_floats;
    Block block;
    float *projected, *copies;
    Overlaps *overlaps;
    Lines current[MAX_TEAM];
    float decay[MAX_TEAM * BLOCK] = {}, beta[MAX_TEAM * BLOCK] = {};
};

// Runs a whole call. Where several teams share a key head, Source::end waits for them all, so that
// it may replace what they read.
template <typename Source, typename Call>
mrt_status run_rule(Cpu cpu, const Call &call, const Rule &rule, Sequences sequences,
                    int sequence_count) {
    const double elements = double(rule.value_heads) * rule.key_dim * rule.value_dim;
    const int threads =
        cpu.threads_for(sequences.tokens() * (0.1 * elements + 100 * rule.value_heads));
    const Teams teams(rule, sequences, sequence_count, threads);
    Team largest = {};
    largest.size = teams.size;
    Arena size;
    Worker(size, rule, teams.size);
    Source(call, largest, size);
    const int used = int(min<int64_t>(threads, teams.count));
    const Workspace workspace(sequences.workspace_bytes(), used, size.size());
    if (!workspace)
        return MRT_ERROR_ALLOCATION;
    sequences.prepare(workspace.shared());

    const FlushSubnormals flush; // a state that only decays would fill with them
    const bool ends_apart = Source::END_WRITES_SHARED && teams.per_key > 1;
    share_parts(used, teams.count, [&](mrt_cpu_parts *parts, int thread) {
        Arena arena(workspace.of(thread));
        Worker worker(arena, rule, teams.size);
        for (int64_t part; (part = mrt_cpu_next(parts)) >= 0;) {
            const Team team = teams[part];
            Arena rest = arena;
            const Source source(call, team, rest);
            worker.run(team, source);
            if (!ends_apart)
                source.end();
        }
        worker.finish();
    });
    parallel(used, ends_apart ? teams.count : 0, [&](int64_t part, int thread) {
        const Team team = teams[part];
        Arena arena(workspace.of(thread));
        Source(call, team, arena).end();
    });
    return MRT_OK;
}

// A [B, T, Hv] array's entries for a team, as [head of the team][token].
inline void load_team_gates(const void *data, const Operand &layout, const Team &team, int first,
                            int count, float *to) {
    Grid gates = grid_of(data, layout, team.sequence.row, 2, 1)
                     .at(team.first_head, team.sequence.start + first);
    gates.row *= team.head_step;
    load_elements(gates, team.size, count, to);
}

// One head of a [B, T, H, D] array, for every token of a row.
MRT_INLINE Grid head_of(const void *data, const Operand &layout, int row, int head) {
    Grid grid = grid_of(data, layout, row, 1, 3).moved(head * layout.stride[2]);
    grid.column = 1; // also where D = 1
    return grid;
}
