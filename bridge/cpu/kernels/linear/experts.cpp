// experts. Tokens are grouped by expert, so only the chosen experts are read, and each once a slab.
// The shared expert is one more, numbered after the others, that every token visits.
#include "outputs.h"

constexpr int SLAB_VISITS = 4096; // bounds the workspace
constexpr int RUN_PAIRS = 4;      // a part of the job takes this many pairs of an expert's tiles
constexpr size_t THREAD_BYTES = 2 * CHUNK_ROWS * PAIR * sizeof(float); // two products' sums

// A token's turn at an expert.
struct Visit {
    int32_t token, expert;
    float weight;
};

// Visits to one expert that are multiplied together.
struct Group {
    int32_t expert, first, count;
};

// A counting sort, with `starts` [experts + 1] as its counters. Returns the number of groups.
int group_visits(const Visit *visits, int count, int experts, int32_t *starts, Visit *sorted,
                 Group *groups) {
    __builtin_memset(starts, 0, (experts + 1) * sizeof *starts);
    for (int i = 0; i < count; ++i)
        ++starts[visits[i].expert + 1];
    int made = 0;
    for (int expert = 0; expert < experts; ++expert) {
        const int end = starts[expert + 1] += starts[expert];
        for (int first = starts[expert]; first < end; first += CHUNK_ROWS)
            groups[made++] = {expert, first, min(CHUNK_ROWS, end - first)};
    }
    for (int i = 0; i < count; ++i)
        sorted[starts[visits[i].expert]++] = visits[i];
    return made;
}

struct FeedForward {
    FeedForwardParts parts;
    const uint8_t *gate, *up, *down;
    Gate gating;
    const void *down_bias;
};

struct Experts {
    Cpu cpu;
    const ExpertsParams &p;
    Activations activations;
    Outputs outputs;
    const int32_t *chosen;
    const float *shares;
    FeedForward networks[2]; // routed, shared
    const void *vector;

    int network_count = vector ? 2 : 1, visits_each = p.k + network_count - 1;
    int slab = evenly(p.rows, ceil_div(SLAB_VISITS, visits_each));
    int total_stride = pairs_of(p.routed.down) * PAIR;

    Inputs inputs[2] = {}, hidden[2] = {}; // room for a slab
    float *totals = nullptr;
    Visit *unsorted = nullptr, *visits = nullptr;
    Group *groups = nullptr;
    int32_t *starts = nullptr;
    const Workspace *workspace = nullptr;
    int64_t first_token = 0; // of the slab
    int tokens = 0, routed_visits = 0, group_count = 0;

    size_t lay_out(void *memory) {
        Arena arena(memory);
        for (int n = 0; n < network_count; ++n) {
            const FeedForwardParts &parts = networks[n].parts;
            Forms before, after;
            before.add(parts.gate), before.add(parts.up), after.add(parts.down);
            inputs[n] = Inputs::take(arena, before, n ? slab : slab * p.k, p.width);
            hidden[n] = Inputs::take(arena, after, n ? slab : slab * p.k, parts.gate.rows);
        }
        totals = arena.take<float>(int64_t(slab) * total_stride);
        unsorted = arena.take<Visit>(slab * visits_each);
        visits = arena.take<Visit>(slab * visits_each);
        groups = arena.take<Group>(slab * visits_each);
        starts = arena.take<int32_t>(p.experts + 2);
        return arena.size();
    }

    float *sums_of(int thread) const { return static_cast<float *>(workspace->of(thread)); }

    int threads_for(const WeightPart &part, int64_t count, int rows) const {
        return cpu.threads_for(nanoseconds_a_byte(rows) * count * part.tiles * part.tile_bytes);
    }

    float shared_weight(int64_t token) const {
        const float factor = activations.norm_factor(token);
        const int64_t stride = p.vector.stride[0];
        F32 sum = {};
        for (int k = 0; k < p.width; k += LANES)
            sum += activations.normed(token, k, factor) *
                   load_any(vector, p.vector.dtype, k * stride, p.width - k, stride);
        return sigmoid(splat(reduce_sum(sum)))[0];
    }

    // An expert out of range gets no visit.
    void sort() {
        routed_visits = 0;
        for (int token = 0; token < tokens; ++token)
            for (int64_t i = (first_token + token) * p.k, end = i + p.k; i < end; ++i)
                if (uint32_t(chosen[i]) < uint32_t(p.experts))
                    unsorted[routed_visits++] = {token, chosen[i], shares[i]};
        const int shared_visits = vector ? tokens : 0;
        activations.for_rows(cpu, shared_visits, [&](int token) {
            unsorted[routed_visits + token] = {token, p.experts,
                                               shared_weight(first_token + token)};
        });
        group_count = group_visits(unsorted, routed_visits + shared_visits, p.experts + 1, starts,
                                   visits, groups);
    }

    // A group's network, its index among that one's experts, and its share of the room.
    struct Task {
        const FeedForward &network;
        int expert;
        Inputs inputs, hidden;
    };
    Task task_of(const Group &group) const {
        const bool shared = group.expert == p.experts;
        const int first = group.first - (shared ? routed_visits : 0);
        return {networks[shared], shared ? 0 : group.expert,
                inputs[shared].slice(first, group.count), hidden[shared].slice(first, group.count)};
    }

    void gather() const {
        const int threads = cpu.threads_for(activations.nanoseconds(tokens * visits_each));
        parallel(threads, group_count, [&](int g, int) {
            const Inputs in = task_of(groups[g]).inputs;
            for (int row = 0; row < in.rows; ++row)
                activations.prepare(first_token + visits[groups[g].first + row].token, in, row);
        });
    }

    // A pair of tiles gives just one block of the next product's inputs.
    void expand() const {
        static_assert(PAIR == BLOCK);
        const int runs = ceil_div(max(hidden[0].blocks, hidden[1].blocks), RUN_PAIRS);
        const int threads = threads_for(p.routed.gate, 2 * tokens * visits_each, 1);
        parallel(threads, int64_t(group_count) * runs, [&](int64_t part, int thread) {
            const Task task = task_of(groups[part / runs]);
            const FeedForward &network = task.network;
            const WeightPart &gate = network.parts.gate, &up = network.parts.up;
            float *const gates = sums_of(thread), *const ups = gates + task.inputs.rows * PAIR;
            const int first = part % runs * RUN_PAIRS;
            for (int pair = first; pair < min(first + RUN_PAIRS, task.hidden.blocks); ++pair) {
                multiply(gate.layout, TilePair(network.gate, gate, pair, task.expert), task.inputs,
                         gates);
                multiply(up.layout, TilePair(network.up, up, pair, task.expert), task.inputs, ups);
                network.gating.apply(task.expert, pair * PAIR, gate.rows - pair * PAIR,
                                     task.inputs.rows, gates);
                for (int row = 0; row < task.inputs.rows; ++row) {
                    F32 y[BLOCK_VECTORS];
                    load_vectors(gates, FLOAT32, row * PAIR, y);
                    // Padding may have met an infinite x, or be the last tile over again.
                    for (int i = 0, at = pair * PAIR; i < BLOCK_VECTORS; ++i, at += LANES)
                        y[i] = select(lane_index() < gate.rows - at, y[i], F32{});
                    task.hidden.put(row, pair, y);
                }
            }
        });
    }

    // A part owns some columns, and adds a token's experts in their order, whichever thread it is.
    void contract() const {
        const int pairs = pairs_of(p.routed.down);
        const int threads = threads_for(p.routed.down, tokens * visits_each, 1);
        const int run = ceil_div(pairs, 4 * threads);
        parallel(threads, ceil_div(pairs, run), [&](int part, int thread) {
            const int first = part * run, end = min(first + run, pairs);
            const auto total = [&](int64_t token, int column) {
                return totals + token * total_stride + column;
            };
            for (int token = 0; token < tokens; ++token)
                __builtin_memset(total(token, first * PAIR), 0,
                                 (end - first) * PAIR * sizeof(float));
            float *const sums = sums_of(thread);
            for (const Group *group = groups; group < groups + group_count; ++group) {
                const Task task = task_of(*group);
                const WeightPart &down = task.network.parts.down;
                for (int pair = first; pair < end; ++pair) {
                    multiply(down.layout, TilePair(task.network.down, down, pair, task.expert),
                             task.hidden, sums);
                    add_bias(task.network.down_bias, p.down_bias, task.expert, pair * PAIR,
                             p.width - pair * PAIR, group->count, sums);
                    for (int row = 0; row < group->count; ++row) {
                        const Visit &visit = visits[group->first + row];
                        float *const to = total(visit.token, pair * PAIR);
                        for (int i = 0; i < PAIR; i += LANES)
                            store(to + i,
                                  mul_add(load(sums + row * PAIR + i), visit.weight, load(to + i)));
                    }
                }
            }
            for (int column = first * PAIR; column < end * PAIR; column += PAIR)
                outputs.write(first_token, tokens, column, min(PAIR, p.width - column),
                              total(0, column), total_stride);
        });
    }
};

mrt_status run(Cpu cpu, const ExpertsParams &p, const void *x, const void *norm,
               const int32_t *chosen, const float *shares, const uint8_t *gate, const uint8_t *up,
               const uint8_t *down, const void *gate_bias, const void *up_bias,
               const void *down_bias, const uint8_t *shared_gate, const uint8_t *shared_up,
               const uint8_t *shared_down, const void *vector, const void *residual, void *y) {
    Experts job{
        cpu,
        p,
        {x, norm, p.x, p.norm, p.width, p.eps},
        {y, nullptr, residual, p.y, {}, p.residual},
        chosen,
        shares,
        {{p.routed, gate, up, down, {p.gating, gate_bias, up_bias}, down_bias},
         {p.shared, shared_gate, shared_up, shared_down, {p.gating, nullptr, nullptr}, nullptr}},
        vector};
    const Workspace workspace(job.lay_out(nullptr), cpu.threads, THREAD_BYTES);
    if (!workspace)
        return MRT_ERROR_ALLOCATION;
    job.lay_out(workspace.shared());
    job.workspace = &workspace;
    for (; job.first_token < p.rows; job.first_token += job.slab) {
        job.tokens = min<int64_t>(job.slab, p.rows - job.first_token);
        job.sort();
        job.gather();
        job.expand();
        job.contract();
    }
    return MRT_OK;
}
