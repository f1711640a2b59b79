#include "cpu/kernel.h"

#include "norm/params.h"

namespace {

constexpr int64_t PART_ELEMENTS = 4096;

mrt_status run(Cpu cpu, const NormParams &p, const void *x, const void *weight, void *y) {
    const auto norm_row = [&](int64_t row) {
        const int64_t from = row * p.x.stride[0], to = row * p.y.stride[0];
        F32 squares = {};
        for (int64_t i = 0; i < p.width; i += LANES) {
            const F32 values = load_any(x, p.x.dtype, from + i, p.width - i);
            squares = mul_add(values, values, squares);
        }
        const float factor = 1 / __builtin_sqrtf(reduce_sum(squares) / p.width + p.eps);
        for (int64_t i = 0, step = p.weight.stride[0]; i < p.width; i += LANES) {
            const F32 gain = load_any(weight, p.weight.dtype, i * step, p.width - i, step);
            const F32 values = load_any(x, p.x.dtype, from + i, p.width - i);
            store_any(y, p.y.dtype, to + i, values * factor * gain, p.width - i);
        }
    };
    const int64_t each = ceil_div(PART_ELEMENTS, p.width);
    parallel(cpu.threads_for(0.2 * p.rows * p.width), ceil_div(p.rows, each),
             [&](int64_t part, int) {
                 for (int64_t row = part * each; row < min(p.rows, (part + 1) * each); ++row)
                     norm_row(row);
             });
    return MRT_OK;
}

} // namespace

MRT_KERNEL(rms_norm, run)
