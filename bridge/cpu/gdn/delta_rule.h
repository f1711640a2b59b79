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
//     end()                          after the last block, also when there was none
#pragma once

#include "chunked.h"
#include "recurrent.h"
#include "sequences.h"

namespace {

constexpr int MAX_TEAM = 4;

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
          scale(p.scale), chunked_from(p.chunked_from), state_layout(p.state),
          target_layout(p.state_out), state(state), target(target) {}

    int64_t value_pitch() const { return round_up(value_dim, STRIP) + 16; }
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

struct RuleScratch {
    float *keys, *v, *o, *projected, *states;
    Overlaps *overlaps;

    RuleScratch(Arena &arena, const Rule &rule, int team)
        : keys(arena.take<float>(2 * BLOCK * KEY_PITCH)),
          v(arena.take<float>(BLOCK * rule.value_pitch())),
          o(arena.take<float>(BLOCK * rule.value_pitch())),
          projected(arena.take<float>(2 * BLOCK * rule.value_pitch())),
          states(arena.take<float>(team * PackedState::floats(rule.key_dim, rule.value_dim))),
          overlaps(arena.take<Overlaps>(1)) {}
};

// The head's state if it will be read and is one block of memory, for prefetching.
inline const void *dense_state(const Rule &rule, const Team &team, int h) {
    if (team.sequence.length == 0 || team.sequence.fresh)
        return nullptr;
    const Grid head = rule.input(team.sequence.slot, team.head(h));
    const bool dense = head.column == 1 ? head.row == rule.value_dim : head.column == rule.key_dim;
    return dense ? head.data : nullptr;
}

template <typename Source>
void run_team(const Rule &rule, const Team &team, const RuleScratch &scratch, Source &source,
              const void *upcoming) {
    const Sequence &sequence = team.sequence;
    const int total = rule.outputs ? sequence.length : sequence.kept;
    const bool writes = writes_state(sequence, rule.in_place);
    if (total == 0 && !writes)
        return;
    const bool chunked = sequence.length >= rule.chunked_from;
    const bool keys_inner = !chunked && has_keys_inner(rule.state_layout, rule.value_dim);
    // Stepping uses the caller's arrays where they lie, so that a step reads and writes them once.
    const bool direct =
        !chunked && has_keys_inner(rule.target_layout, rule.value_dim) == keys_inner;

    PackedState work[MAX_TEAM];
    State current[MAX_TEAM];
    for (int h = 0; h < team.size; ++h) {
        float *memory = scratch.states + h * PackedState::floats(rule.key_dim, rule.value_dim);
        work[h] = PackedState::at(memory, rule.key_dim, rule.value_dim, keys_inner);
        current[h] = work[h].state;
        const bool copies = writes && sequence.kept == 0;
        if (sequence.fresh)
            work[h].clear();
        else if (chunked || copies)
            work[h].read(rule.input(sequence.slot, team.head(h)));
        else
            current[h] = state_of(rule.input(sequence.slot, team.head(h)), keys_inner);
        if (copies)
            work[h].write(rule.output(sequence.slot, team.head(h)));
    }
    if (total == 0)
        return;

    float decay[MAX_TEAM * BLOCK] = {}, beta[MAX_TEAM * BLOCK] = {};
    float *q = scratch.keys + (rule.outputs ? BLOCK * KEY_PITCH : 0);
    Block block = {0,
                   rule.key_dim,
                   rule.value_dim,
                   rule.value_pitch(),
                   rule.outputs,
                   rule.scale,
                   scratch.keys,
                   q,
                   scratch.v,
                   scratch.o,
                   decay,
                   beta};
    source.begin();
    for (int first = 0; first < total; first += block.tokens) {
        // A block ends where the state is kept.
        block.tokens = min(BLOCK, (first < sequence.kept ? sequence.kept : total) - first);
        const bool keeps = first + block.tokens == sequence.kept;
        const bool advances = keeps || first + block.tokens < total;
        source.load_gates(first, block.tokens, decay, beta);
        for (int i = 0; i < team.size * block.tokens; i += LANES)
            store(decay + i, exp(load(decay + i)));
        source.load_keys(block, first);
        if (chunked)
            scratch.overlaps->compute(block);

        for (int h = 0; h < team.size; ++h) {
            block.decay = decay + h * block.tokens;
            block.beta = beta + h * block.tokens;
            source.load_values(block, first, h);
            const Grid target = rule.output(sequence.slot, team.head(h));
            if (chunked) {
                chunk_block(block, *scratch.overlaps, work[h].state, scratch.projected, advances);
            } else {
                const State to = keeps && direct ? state_of(target, keys_inner)
                                 : advances      ? work[h].state
                                                 : State{};
                const void *next = h + 1 < team.size ? dense_state(rule, team, h + 1) : upcoming;
                step_block(block, {current[h], work[h].state, to}, keys_inner,
                           first == 0 ? next : nullptr);
                current[h] = to;
            }
            if (keeps && !direct)
                work[h].write(target);
            if (rule.outputs)
                source.store_outputs(block, first, h);
        }
    }
}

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
    RuleScratch(size, rule, teams.size);
    Source(call, largest, size);
    const int used = int(min<int64_t>(threads, teams.count));
    const Workspace workspace(sequences.workspace_bytes(), used, size.size());
    if (!workspace)
        return MRT_ERROR_ALLOCATION;
    sequences.prepare(workspace.shared());

    const FlushSubnormals flush; // a state that only decays would fill with them
    const bool ends_apart = Source::END_WRITES_SHARED && teams.per_key > 1;
    parallel(used, teams.count, [&](int64_t part, int thread) {
        const Team team = teams[part];
        Arena arena(workspace.of(thread));
        const RuleScratch scratch(arena, rule, team.size);
        Source source(call, team, arena);
        const bool more = part + 1 < teams.count;
        run_team(rule, team, scratch, source,
                 more ? dense_state(rule, teams[part + 1], 0) : nullptr);
        if (!ends_apart)
            source.end();
    });
    parallel(used, ends_apart ? teams.count : 0, [&](int64_t part, int thread) {
        const Team team = teams[part];
        Arena arena(workspace.of(thread));
        Source(call, team, arena).end();
    });
    return MRT_OK;
}

// One head of a [B, T, H, D] array, for every token of a row.
inline Grid head_of(const void *data, const Operand &layout, int row, int head) {
    Grid grid = grid_of(data, layout, row, 1, 3).moved(head * layout.stride[2]);
    grid.column = 1; // also where D = 1
    return grid;
}

} // namespace
