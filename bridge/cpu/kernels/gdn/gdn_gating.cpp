// The gates of Gated DeltaNet: g = rate * softplus(a + dt_bias) and beta = sigmoid(b).
#include "gates.h"
#include "gdn/params.h"

constexpr int64_t PART_ELEMENTS = 2048;

// Up to LANES heads of one row of a [rows, heads] operand.
MRT_INLINE F32 load_heads(const void *base, const Operand &layout, int64_t row, int64_t head,
                          int64_t count) {
    const int64_t index = row * layout.stride[0] + head * layout.stride[1];
    return load_any(base, layout.dtype, index, count, layout.stride[1]);
}

MRT_INLINE void store_heads(float *base, const Operand &layout, int64_t row, int64_t head,
                            int64_t count, F32 x) {
    store(base + row * layout.stride[0] + head * layout.stride[1], x, count, layout.stride[1]);
}

MRT_INLINE F32 load_weights(const void *base, const Operand &layout, int64_t head, int64_t count) {
    return load_any(base, layout.dtype, head * layout.stride[0], count, layout.stride[0]);
}

mrt_status run(Cpu cpu, const GatingParams &p, const void *a, const void *b, const void *decay,
               const void *dt_bias, float *g, float *beta) {
    const auto gate_rows = [&](int64_t begin, int64_t end) {
        for (int64_t head = 0; head < p.heads; head += LANES) {
            const int64_t count = p.heads - head;
            const F32 bias = load_weights(dt_bias, p.dt_bias, head, count);
            const F32 given = load_weights(decay, p.decay, head, count);
            for (int64_t row = begin; row < end; ++row) {
                const F32 x = load_heads(a, p.a, row, head, count) + bias;
                const F32 value =
                    p.decay_is_log ? log_decay_of(given, x) : scaled_softplus(given, x);
                const F32 strength = sigmoid(load_heads(b, p.b, row, head, count));
                store_heads(g, p.g, row, head, count, p.log_decay ? value : -value);
                store_heads(beta, p.beta, row, head, count, strength);
            }
        }
    };
    if (p.rows * p.heads <= PART_ELEMENTS) {
        gate_rows(0, p.rows);
        return MRT_OK;
    }
    const int64_t rows = ceil_div(PART_ELEMENTS, p.heads);
    parallel(cpu.threads_for(1.5 * p.rows * p.heads), ceil_div(p.rows, rows),
             [&](int64_t part, int) { gate_rows(part * rows, min(p.rows, (part + 1) * rows)); });
    return MRT_OK;
}
