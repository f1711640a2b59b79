// What the lanes of a SIMD group compute together.
#include "runtime.h"

namespace simulator {
namespace {

// What is read from a lane that does not exist or has returned: a NaN, and a wild index.
constexpr unsigned POISON = 0x7fdead00;

float as_float(unsigned word) {
    return __builtin_bit_cast(float, word);
}

unsigned as_word(float value) {
    return __builtin_bit_cast(unsigned, value);
}

// Pairs lanes as a butterfly does, so that sums round as they do on NVIDIA GPUs.
unsigned reduce(const Request &request, unsigned *words, uint32_t live) {
    if (request.operation == Operation::Load)
        return words[__builtin_ctz(live)];
    for (unsigned half = SIMD_WIDTH / 2; half; half /= 2) {
        for (unsigned lane = 0; lane < half; ++lane) {
            if (!(live >> (lane + half) & 1))
                continue;
            const unsigned other = words[lane + half];
            words[lane] = live >> lane & 1
                              ? combine(request.operation, request.number, words[lane], other)
                              : other;
        }
        live = (live | live >> half) & ((1u << half) - 1);
    }
    return words[0];
}

void prefix(const Request &request, Thread *lanes, uint32_t live) {
    const bool product = request.operation == Operation::Multiply;
    unsigned total = request.number == Number::Float ? as_word(product) : product;
    for (; live; live &= live - 1) {
        unsigned &word = lanes[__builtin_ctz(live)].word;
        const unsigned next = combine(request.operation, request.number, total, word);
        word = request.collective == Collective::InclusivePrefix ? next : total;
        total = next;
    }
}

void multiply_matrices(Thread *lanes, uint32_t live) {
    float a[64], b[64], c[64];
    for (unsigned lane = 0; lane < SIMD_WIDTH; ++lane) {
        for (unsigned i = 0; i < 2; ++i) {
            const unsigned place = fragment_place(lane, i);
            a[place] = live == ~0u ? lanes[lane].a[i] : as_float(POISON);
            b[place] = lanes[lane].b[i];
            c[place] = lanes[lane].c[i];
        }
    }
    for (int row = 0; row < 64; row += 8)
        for (int k = 0; k < 8; ++k)
            for (int column = 0; column < 8; ++column)
                c[row + column] = __builtin_fmaf(a[row + k], b[8 * k + column], c[row + column]);
    for (unsigned lane = 0; lane < SIMD_WIDTH; ++lane)
        for (unsigned i = 0; i < 2; ++i)
            lanes[lane].c[i] = c[fragment_place(lane, i)];
}

} // namespace

unsigned combine(Operation operation, Number number, unsigned a, unsigned b) {
    const bool real = number == Number::Float;
    const bool less = number == Number::Int ? int(a) < int(b) : a < b;
    switch (operation) {
    case Operation::Add:
        return real ? as_word(as_float(a) + as_float(b)) : a + b;
    case Operation::Multiply:
        return real ? as_word(as_float(a) * as_float(b)) : a * b;
    case Operation::Min:
        return real ? as_word(__builtin_fminf(as_float(a), as_float(b))) : less ? a : b;
    case Operation::Max:
        return real ? as_word(__builtin_fmaxf(as_float(a), as_float(b))) : less ? b : a;
    case Operation::And:
        return a & b;
    case Operation::Or:
        return a | b;
    case Operation::Xor:
        return a ^ b;
    case Operation::Exchange:
        return b;
    case Operation::Load:
        return a;
    }
}

void resolve(Thread *lanes, uint32_t live) {
    const Request request = lanes[__builtin_ctz(live)].request;
    unsigned words[SIMD_WIDTH], result = 0;
    for (unsigned lane = 0; lane < SIMD_WIDTH; ++lane)
        words[lane] = live >> lane & 1 ? lanes[lane].word : POISON;

    switch (request.collective) {
    case Collective::MatrixProduct:
        return multiply_matrices(lanes, live);
    case Collective::InclusivePrefix:
    case Collective::ExclusivePrefix:
        return prefix(request, lanes, live);
    case Collective::Shuffle:
        for (Thread *lane = lanes; lane < lanes + SIMD_WIDTH; ++lane)
            lane->word = lane->source_lane < SIMD_WIDTH ? words[lane->source_lane] : POISON;
        return;
    case Collective::Ballot:
        for (unsigned lane = 0; lane < SIMD_WIDTH; ++lane)
            result |= unsigned(words[lane] == 1) << lane;
        break;
    case Collective::Reduce:
        result = reduce(request, words, live);
        break;
    }
    for (unsigned lane = 0; lane < SIMD_WIDTH; ++lane)
        lanes[lane].word = result;
}

} // namespace simulator

// The compiler calls this for a conversion to bfloat, and GCC 12's run-time library lacks it. The
// result is the low half of a float's register: returning a __bf16 would call this function.
extern "C" float __truncsfbf2(float value) {
    const unsigned bits = __builtin_bit_cast(unsigned, value);
    const unsigned rounded = value != value ? 0x7fc00000 : bits + 0x7fff + (bits >> 16 & 1);
    return __builtin_bit_cast(float, rounded >> 16);
}
