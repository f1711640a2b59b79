// linear, and with `up`, swiglu.
#include "outputs.h"

// A part of the job is at least this much work, counted in bytes of weights times rows.
constexpr int64_t LEAST_PART = 32 << 10;
constexpr int SLAB_ROWS = 4 * CHUNK_ROWS; // bounds the workspace

struct Products {
    const ProductsParams &p;
    const uint8_t *weight, *up;
    Gate gate;
    Outputs outputs;

    // Pairs are numbered through all the parts.
    void run_pair(int64_t pair, const Inputs &in, int64_t first_row, float *sums) const {
        const WeightPart *part = p.parts;
        for (; pair >= pairs_of(*part); ++part)
            pair -= pairs_of(*part);
        multiply(part->layout, TilePair(weight, *part, pair), in, sums);
        const int64_t column = part->first_row + pair * PAIR;
        const int count = min<int64_t>(PAIR, part->rows - pair * PAIR);
        if (up) {
            multiply(p.up.layout, TilePair(up, p.up, pair), in, sums + in.rows * PAIR);
            gate.apply(0, column, count, in.rows, sums);
        }
        outputs.write(first_row, in.rows, column, count, sums, PAIR);
    }
};

mrt_status run(Cpu cpu, const ProductsParams &p, const void *x, const void *norm,
               const uint8_t *weight, const uint8_t *up, const void *bias, const void *gate_bias,
               const void *up_bias, const void *residual, void *y) {
    Forms forms;
    int64_t pairs = 0, bytes = 0;
    for (int i = 0; i < p.part_count; ++i) {
        forms.add(p.parts[i]);
        pairs += pairs_of(p.parts[i]), bytes += int64_t(p.parts[i].tiles) * p.parts[i].tile_bytes;
    }
    if (up)
        forms.add(p.up), bytes += int64_t(p.up.tiles) * p.up.tile_bytes;

    // A narrow matrix has too few pairs to go round, so its rows are cut finer.
    const int slab = evenly(p.rows, SLAB_ROWS);
    const int chunk = evenly(slab, pairs < 4 * cpu.threads ? CHUNK_ROWS / 4 : CHUNK_ROWS);
    const int threads = cpu.threads_for(bytes * nanoseconds_a_byte(slab));
    Arena arena;
    Inputs::take(arena, forms, slab, p.width);
    const Workspace workspace(arena.size(), threads, 2 * chunk * PAIR * sizeof(float));
    if (!workspace)
        return MRT_ERROR_ALLOCATION;
    arena = Arena(workspace.shared());
    const Inputs room = Inputs::take(arena, forms, slab, p.width);

    const Activations activations{x, norm, p.x, p.norm, p.width, p.eps};
    const Products products{p,
                            weight,
                            up,
                            {p.gating, gate_bias, up_bias},
                            {y, bias, residual, p.y, p.bias, p.residual}};
    const int64_t run = ceil_div(LEAST_PART * pairs, bytes * chunk), runs = ceil_div(pairs, run);
    for (int64_t first = 0; first < p.rows; first += slab) {
        const int rows = min<int64_t>(slab, p.rows - first);
        const auto chunk_at = [&](int row) { return room.slice(row, min(chunk, rows - row)); };
        activations.for_rows(cpu, rows, [&](int row) {
            activations.prepare(first + row, chunk_at(row - row % chunk), row % chunk);
        });
        parallel(threads, ceil_div(rows, chunk) * runs, [&](int64_t part, int thread) {
            const int64_t row = part / runs * chunk, start = part % runs * run;
            float *const sums = static_cast<float *>(workspace.of(thread));
            for (int64_t pair = start; pair < min(pairs, start + run); ++pair)
                products.run_pair(pair, chunk_at(row), first + row, sums);
        });
    }
    return MRT_OK;
}
