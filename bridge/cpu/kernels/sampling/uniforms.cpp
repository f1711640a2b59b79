// uniforms. A vector holds consecutive draws of one lane.
#include "sampling/params.h"

#include "sampling/threefry.h"

constexpr int64_t PART = 1024; // draws

mrt_status run(Cpu cpu, const UniformsParams &p, const void *seeds, const int32_t *positions,
               float *values) {
    const int64_t parts = ceil_div(p.draws, PART);
    const int threads = cpu.threads_for(p.lanes * (20.0 + 2.0 * p.draws));
    parallel(threads, p.lanes * parts, [&](int64_t part, int) {
        const int64_t lane = part / parts, first = part % parts * PART;
        const int64_t index = lane * p.seeds.stride[0], end = min<int64_t>(first + PART, p.draws);
        const uint64_t seed = p.seeds.dtype == INT64 ? static_cast<const int64_t *>(seeds)[index]
                                                     : static_cast<const int32_t *>(seeds)[index];
        const U32 position = splat(uint32_t(positions[lane * p.positions.stride[0]]));
        for (int64_t draw = first; draw < end; draw += LANES) {
            const U32 bits = random_bits(uint32_t(seed), uint32_t(seed >> 32), position,
                                         U32(lane_index()) + uint32_t(draw));
            store(values + lane * p.values.stride[0] + draw * p.values.stride[1],
                  to_float(I32(bits)) * 0x1p-24f, end - draw, p.values.stride[1]);
        }
    });
    return MRT_OK;
}
