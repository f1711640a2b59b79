#include "norm/params.h"

constexpr int64_t PART_ELEMENTS = 4096;

mrt_status run(Cpu cpu, const NormParams &p, const void *x, const void *weight,
               const void *residual, void *y) {
    const auto norm_row = [&](int64_t row) {
        const int64_t from = row * p.x.stride[0], to = row * p.y.stride[0];
        F32 squares = {};
        for (int64_t i = 0; i < p.width; i += LANES) {
            const F32 values = load_any(x, p.x.dtype, from + i, p.width - i);
            squares = mul_add(values, values, squares);
        }
        const float factor = 1 / __builtin_sqrtf(reduce_sum(squares) / p.width + p.eps);
        const int64_t gains = p.gains > 1 ? row % p.gains * p.weight.stride[0] : 0;
        const int64_t *const r = p.residual.stride, step = p.weight.stride[1];
        for (int64_t i = 0; i < p.width; i += LANES) {
            const int64_t count = p.width - i;
            F32 values = load_any(x, p.x.dtype, from + i, count) * factor;
            if (weight)
                values *= load_any(weight, p.weight.dtype, gains + i * step, count, step);
            if (residual)
                values += load_any(residual, p.residual.dtype, row * r[0] + i * r[1], count, r[1]);
            store_any(y, p.y.dtype, to + i, values * p.scale, count);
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
