// uniforms: a thread for each number.
#include "common/common.h"
#include "params.h"
#include "threefry.h"

KERNEL void uniforms_fill(constant UniformsParams &p, const device int *seeds,
                          const device int *positions, device float *values, Place at) {
    const uint index = at.group.x * at.threads + at.index;
    const uint lane = index / uint(p.draws), draw = index % uint(p.draws);
    if (lane >= uint(p.lanes))
        return;
    const bool wide = p.seeds.dtype == INT64;
    const long word = lane * p.seeds.stride[0] * (wide ? 2 : 1);
    const int low = seeds[word], high = wide ? seeds[word + 1] : (low < 0 ? -1 : 0);
    const uint position = uint(positions[lane * p.positions.stride[0]]);
    values[lane * p.values.stride[0] + draw * p.values.stride[1]] =
        float(random_bits(uint(low), uint(high), position, draw)) / 16777216.0f;
}
