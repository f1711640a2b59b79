// moe. Tokens are grouped by expert, so only the chosen experts are read, and each once a slab.
// The shared expert is one more, numbered after the others, that every token visits.
#include "outputs.h"
#include "routing.h"

namespace {

constexpr int SLAB_VISITS = 4096; // bounds the workspace
constexpr int RUN_PAIRS = 4;      // a part of the job takes this many pairs of an expert's tiles

struct FeedForward {
    FeedForwardParts parts;
    const uint8_t *gate, *up, *down;
};

struct Experts {
    Cpu cpu;
    const ExpertsParams &p;
    Activations activations;
    Outputs outputs;
    const uint8_t *router;
    FeedForward networks[2]; // routed, shared
    const void *vector;

    int experts = p.router.rows, logit_stride = pairs_of(p.router) * PAIR;
    int network_count = vector ? 2 : 1, visits_each = p.k + network_count - 1;
    int slab = evenly(p.rows, ceil_div(SLAB_VISITS, visits_each));
    int total_stride = pairs_of(p.routed.down) * PAIR;

    Inputs router_inputs = {}, inputs[2] = {}, hidden[2] = {}; // room for a slab
    float *logits = nullptr, *totals = nullptr;
    Visit *chosen = nullptr, *visits = nullptr;
    Group *groups = nullptr;
    int32_t *starts = nullptr;
    const Workspace *workspace = nullptr;
    int64_t first_token = 0; // of the slab
    int tokens = 0, group_count = 0;

    size_t lay_out(void *memory) {
        Arena arena(memory);
        router_inputs = Inputs::take(arena, {false, true}, min(slab, CHUNK_ROWS), p.width);
        for (int n = 0; n < network_count; ++n) {
            const FeedForwardParts &parts = networks[n].parts;
            Forms before, after;
            before.add(parts.gate), before.add(parts.up), after.add(parts.down);
            inputs[n] = Inputs::take(arena, before, n ? slab : slab * p.k, p.width);
            hidden[n] = Inputs::take(arena, after, n ? slab : slab * p.k, parts.gate.rows);
        }
        logits = arena.take<float>(int64_t(slab) * logit_stride);
        totals = arena.take<float>(int64_t(slab) * total_stride);
        chosen = arena.take<Visit>(slab * visits_each);
        visits = arena.take<Visit>(slab * visits_each);
        groups = arena.take<Group>(slab * visits_each);
        starts = arena.take<int32_t>(experts + 2);
        return arena.size();
    }

    // Each thread has two products' sums, and room to widen the router's tiles.
    size_t thread_bytes() const {
        return (2 * CHUNK_ROWS + round_up(p.width, BLOCK)) * PAIR * sizeof(float);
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

    void route() {
        for (int first = 0; first < tokens; first += CHUNK_ROWS) {
            const Inputs in = router_inputs.slice(0, min(CHUNK_ROWS, tokens - first));
            activations.for_rows(cpu, in.rows, [&](int row) {
                activations.prepare(first_token + first + row, in, row);
            });
            const int threads = threads_for(p.router, 1, in.rows);
            parallel(threads, pairs_of(p.router), [&](int pair, int thread) {
                float *const sums = sums_of(thread);
                router_logits(p.router, router, pair, in, sums + 2 * CHUNK_ROWS * PAIR, sums);
                for (int64_t row = 0; row < in.rows; ++row)
                    __builtin_memcpy(logits + (first + row) * logit_stride + pair * PAIR,
                                     sums + row * PAIR, PAIR * sizeof(float));
            });
        }
        activations.for_rows(cpu, tokens, [&](int token) {
            Visit *const own = chosen + token * visits_each;
            choose_experts(logits + int64_t(token) * logit_stride, experts, p.k, p.normalize, token,
                           own);
            if (vector)
                own[p.k] = {token, experts, shared_weight(first_token + token)};
        });
        group_count =
            group_visits(chosen, tokens * visits_each, experts + 1, starts, visits, groups);
    }

    // A group's network, its index among that one's experts, and its share of the room.
    struct Task {
        const FeedForward &network;
        int expert;
        Inputs inputs, hidden;
    };
    Task task_of(const Group &group) const {
        const bool shared = group.expert == experts;
        const int first = group.first - (shared ? tokens * p.k : 0);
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
                for (int row = 0; row < task.inputs.rows; ++row) {
                    F32 y[BLOCK_VECTORS];
                    activate(gates + row * PAIR, ups + row * PAIR, y);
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
               const uint8_t *router, const uint8_t *gate, const uint8_t *up, const uint8_t *down,
               const uint8_t *shared_gate, const uint8_t *shared_up, const uint8_t *shared_down,
               const void *vector, const void *residual, void *y) {
    Experts job{cpu,
                p,
                {x, norm, p.x, p.norm, p.width, p.eps},
                {y, nullptr, residual, p.y, {}, p.residual},
                router,
                {{p.routed, gate, up, down}, {p.shared, shared_gate, shared_up, shared_down}},
                vector};
    const Workspace workspace(job.lay_out(nullptr), cpu.threads, job.thread_bytes());
    if (!workspace)
        return MRT_ERROR_ALLOCATION;
    job.lay_out(workspace.shared());
    job.workspace = &workspace;
    for (; job.first_token < p.rows; job.first_token += job.slab) {
        job.tokens = min<int64_t>(job.slab, p.rows - job.first_token);
        job.route();
        job.gather();
        job.expand();
        job.contract();
    }
    return MRT_OK;
}

} // namespace

MRT_KERNEL(experts, run)
