// route: the router's logits, and each token's best experts with their weights.
#include "outputs.h"

// Two tiles of the router's logits. Rounding x could change a choice, so a quantised router is
// widened to float32, in `widened`, and not x narrowed.
void router_logits(const WeightPart &router, const uint8_t *data, int pair, const Inputs &in,
                   float *widened, float *logits) {
    const TilePair packed(data, router, pair);
    if (is_dense(router.layout.codes))
        return multiply(router.layout, packed, in, logits);
    WeightPart wide = {};
    wide.layout.codes = CODES_F32, wide.tiles = 2;
    wide.tile_bytes = in.blocks * block_bytes(CODES_F32);
    for (int column = 0; column < PAIR; column += LANES) {
        const int row = TilePair::row(column);
        float *const to = widened + (column - row) * in.blocks * BLOCK + row;
        for (int block = 0; block < in.blocks; ++block)
            dequantize_block(router.layout, packed.tile(column), block, row,
                             to + block * BLOCK * TILE_ROWS);
    }
    multiply(wide.layout, TilePair(reinterpret_cast<uint8_t *>(widened), wide, 0), in, logits);
}

// Fills chosen[k] and shares[k], best first, from logits that have room for a whole last vector.
void choose_experts(const RouterParams &p, const float *logits, const void *scales, int32_t *chosen,
                    float *shares) {
    const int experts = p.router.rows, k = p.k;
    for (int expert = 0, kept = 0; expert < experts; ++expert) {
        const float logit = logits[expert];
        if (kept == k && !(logit > shares[k - 1]))
            continue;
        int at = kept < k ? kept++ : k - 1;
        for (; at > 0 && logit > shares[at - 1]; --at)
            chosen[at] = chosen[at - 1], shares[at] = shares[at - 1];
        chosen[at] = expert, shares[at] = logit;
    }

    const float best = shares[0];
    F32 all = {};
    for (int first = 0; first < experts; first += LANES)
        all += select(first_lanes(experts - first), exp(load(logits + first) - best), F32{});
    float of_chosen = 0;
    for (int i = 0; i < k; ++i)
        of_chosen += shares[i] = exp(splat(shares[i] - best))[0];
    const float everything = reduce_sum(all);
    // A NaN logit, chosen or not, spoils every weight.
    const float total = p.normalize && everything == everything ? of_chosen : everything;
    for (int i = 0; i < k; ++i) {
        shares[i] /= total;
        if (scales)
            shares[i] *= load_any(scales, p.scales.dtype, chosen[i] * p.scales.stride[0]);
    }
}

mrt_status run(Cpu cpu, const RouterParams &p, const void *x, const void *norm,
               const uint8_t *router, const void *bias, const void *scales, int32_t *chosen,
               float *shares) {
    const int chunk = evenly(p.rows, CHUNK_ROWS), pairs = pairs_of(p.router);
    Inputs room;
    float *logits;
    const auto lay_out = [&](Arena arena) {
        room = Inputs::take(arena, {false, true}, chunk, p.width);
        logits = arena.take<float>(int64_t(chunk) * pairs * PAIR);
        return arena.size();
    };
    // Each thread has a product's sums, and room to widen the router's tiles.
    const Workspace workspace(lay_out(Arena()), cpu.threads,
                              (chunk + round_up(p.width, BLOCK)) * PAIR * sizeof(float));
    if (!workspace)
        return MRT_ERROR_ALLOCATION;
    lay_out(Arena(workspace.shared()));

    const Activations activations{x, norm, p.x, p.norm, p.width, p.eps};
    const int threads =
        cpu.threads_for(nanoseconds_a_byte(chunk) * p.router.tiles * p.router.tile_bytes);
    for (int64_t first = 0; first < p.rows; first += chunk) {
        const Inputs in = room.slice(0, min<int64_t>(chunk, p.rows - first));
        activations.for_rows(cpu, in.rows,
                             [&](int row) { activations.prepare(first + row, in, row); });
        parallel(threads, pairs, [&](int pair, int thread) {
            float *const sums = static_cast<float *>(workspace.of(thread));
            router_logits(p.router, router, pair, in, sums + chunk * PAIR, sums);
            add_bias(bias, p.bias, 0, pair * PAIR, p.router.rows - pair * PAIR, in.rows, sums);
            for (int64_t row = 0; row < in.rows; ++row)
                __builtin_memcpy(logits + (row * pairs + pair) * PAIR, sums + row * PAIR,
                                 PAIR * sizeof(float));
        });
        activations.for_rows(cpu, in.rows, [&](int64_t row) {
            const int64_t at = (first + row) * p.k;
            choose_experts(p, logits + row * pairs * PAIR, scales, chosen + at, shares + at);
        });
    }
    return MRT_OK;
}
