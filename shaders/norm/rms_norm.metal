// RMS norm, with a threadgroup for each row.
#include "common/strided_floats.h"
#include "params.h"

enum NormSizes { HELD = 3, MOST_SIMDS = 16 };

struct NormMemory {
    float squares[MOST_SIMDS];
};

// A thread's quads of one array's row. All of a thread's loads start before any is used, since a
// token's norm takes as long as its chain of waits for memory.
template <int Type>
struct Quads {
    uint4 bits[HELD];

    void fetch(const device uchar *base, constant Operand &array, uint row, int first, int width,
               Place at) thread {
        StridedFloats run = strided_floats<Type>(base, array, row * array.stride[0], 1, 1);
        run.step = Type == ANY_FLOAT ? run.step : float_size(Type);
        UNROLL for (int j = 0; j < HELD; ++j, first += 4 * int(at.threads)) {
            bits[j] = uint4(0u);
            if (array.present && first < width)
                bits[j] = fetch_quad<Type>(run, first, min(width - first, 4));
        }
    }
};

// With a `Type`, all the arrays have it, and their rows are aligned and of whole quads.
template <int Type>
KERNEL void rms_norm(constant NormParams &p, const device uchar *x, const device uchar *weight,
                     const device uchar *residual, device uchar *y, threadgroup NormMemory &memory,
                     Place at) {
    const uint row = at.group.x, gain_row = p.gains > 1 ? row % uint(p.gains) : 0u;
    const int own = 4 * int(at.index), apart = 4 * int(at.threads), stride = HELD * apart;
    Quads<Type> held, gains, addends;
    gains.fetch(weight, p.weight, gain_row, own, p.width, at);
    addends.fetch(residual, p.residual, row, own, p.width, at);
    float squares = 0.0f;
    // From the row's end, so that its first quads are still held when the sum is known.
    ROLLED for (int first = (p.width - 1) / stride * stride + own; first >= 0; first -= stride) {
        held.fetch(x, p.x, row, first, p.width, at);
        issue_fetches();
        UNROLL for (int i = 0; i < 4 * HELD; ++i) {
            const float value = from_quad<Type>(held.bits[i / 4], p.x.dtype)[i % 4];
            if (Type != ANY_FLOAT || first + i / 4 * apart + i % 4 < p.width)
                squares = fma(value, value, squares);
        }
    }
    squares = simd_sum(squares);
    if (at.lane == 0)
        memory.squares[at.simd] = squares;
    threadgroup_barrier(mem_flags::mem_threadgroup);
    squares = simd_sum(at.lane < at.threads / 32 ? memory.squares[at.lane] : 0.0f);

    const float factor = rsqrt(fast::divide(squares, float(p.width)) + p.eps);
    ROLLED for (int first = own; first < p.width; first += stride) {
        if (first != own) {
            held.fetch(x, p.x, row, first, p.width, at);
            gains.fetch(weight, p.weight, gain_row, first, p.width, at);
            addends.fetch(residual, p.residual, row, first, p.width, at);
        }
        UNROLL for (int j = 0; j < HELD; ++j) {
            const int column = first + j * apart, dtype = p.x.dtype;
            float4 values = from_quad<Type>(held.bits[j], dtype) * factor;
            if (p.weight.present)
                values *= from_quad<Type>(gains.bits[j], p.weight.dtype);
            if (p.residual.present)
                values += from_quad<Type>(addends.bits[j], p.residual.dtype);
            if (column < p.width)
                store_quad<Type>(y, dtype, row * p.y.stride[0] + column, 1, values * p.scale,
                                 p.width - column);
        }
    }
}
