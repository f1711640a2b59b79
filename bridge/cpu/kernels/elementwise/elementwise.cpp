// add, multiply and the activations. Every result gets the same operations in the same order, so
// its bits do not depend on where it lies.
#include "activation.h"

constexpr int64_t PART_ELEMENTS = 4096;

// One row of an operand.
struct Row {
    const void *base;
    int dtype;
    int64_t start, stride;

    Row(const void *base, const Operand &array, const int32_t *shape, int64_t row)
        : base(base), dtype(array.dtype), start(0), stride(array.stride[3]) {
        for (int axis = 2; axis >= 0 && row; row /= shape[axis--])
            start += row % shape[axis] * array.stride[axis];
    }

    // `count` elements `step` apart, from `offset` after the one in `column`.
    MRT_INLINE F32 read(int64_t column, int64_t offset, int64_t count, int64_t step) const {
        const int64_t at = start + column * stride + offset;
        return step ? load_any(base, dtype, at, count, step) : splat(load_any(base, dtype, at));
    }
};

void run_columns(const ElementwiseParams &given, Row x, Row times, Row residual, Row to, void *y,
                 int64_t first, int64_t end) {
    const ElementwiseParams p = given; // which no store can be thought to change
    const int64_t x_stride = p.sums_rows ? p.x_step : x.stride;
    const int64_t times_stride = p.sums_rows ? p.times_step : times.stride;
    const auto terms = [&](int64_t column, int64_t i, int64_t count) MRT_INLINE_LAMBDA {
        const F32 value =
            activated(p.activation, x.read(column, i * p.x_step, count, x_stride) * p.input_scale);
        return times.base ? value * times.read(column, i * p.times_step, count, times_stride)
                          : value;
    };
    for (int64_t column = first; column < end; column += LANES) {
        const int64_t count = min<int64_t>(LANES, end - column);
        F32 sums = {};
        for (int lane = 0; p.sums_rows && lane < count; ++lane) {
            F32 parts = {};
            for (int64_t i = 0; i < p.terms; i += LANES)
                parts +=
                    select(first_lanes(p.terms - i), terms(column + lane, i, p.terms - i), F32{});
            sums[lane] = reduce_sum(parts);
        }
        for (int64_t i = 0; !p.sums_rows && i < p.terms; ++i)
            sums += terms(column, i, count);
        const F32 addend =
            residual.base ? residual.read(column, 0, count, residual.stride) : splat(p.offset);
        store_any(y, to.dtype, to.start + column * to.stride, mul_add(sums, p.scale, addend), count,
                  to.stride);
    }
}

// `terms` and `factors` are the whole of x and times, of which `p` describes the first term.
mrt_status run(Cpu cpu, const ElementwiseParams &p, const void *terms, const void *factors,
               const void *residual, void *y) {
    const int64_t rows = int64_t(p.shape[0]) * p.shape[1] * p.shape[2], width = p.shape[3];
    const int64_t results = round_up(ceil_div(PART_ELEMENTS, max(p.terms, 1)), LANES);
    const int64_t pieces = ceil_div(width, results), each = ceil_div(results, width);
    const int threads = cpu.threads_for((p.activation ? 0.6 : 0.2) * rows * width * p.terms);
    parallel(threads, ceil_div(rows, each) * pieces, [&](int64_t part, int) {
        const int64_t first = part % pieces * results, start = part / pieces * each;
        for (int64_t row = start; row < min(rows, start + each); ++row)
            run_columns(p, {terms, p.x, p.shape, row}, {factors, p.times, p.shape, row},
                        {residual, p.residual, p.shape, row}, {y, p.y, p.shape, row}, y, first,
                        min(width, first + results));
    });
    return MRT_OK;
}
