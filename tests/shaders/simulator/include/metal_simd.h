// Barriers and SIMD-group functions. As in Metal, these take no bool, bfloat or 64-bit type.
#pragma once

#include "intrinsics.h"
#include "metal_traits.h"

#define _LINE int line = __builtin_LINE()

namespace metal {

enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2, mem_texture = 4 };

constexpr mem_flags operator|(mem_flags a, mem_flags b) {
    return mem_flags(int(a) | int(b));
}

METAL_FUNC void threadgroup_barrier(mem_flags flags, _LINE) {
    simulator::group_barrier(int(flags) & int(mem_flags::mem_threadgroup), line);
}
METAL_FUNC void simdgroup_barrier(mem_flags, _LINE) {
    simulator::simd_barrier(line);
}

// The 32-bit type in which a T travels.
template <typename T>
using _Word =
    conditional_t<is_floating_point_v<T>, float, conditional_t<is_signed_v<T>, int, uint>>;

template <typename T>
constexpr simulator::Number _number = is_floating_point_v<T> ? simulator::Number::Float
                                      : is_signed_v<T>       ? simulator::Number::Int
                                                             : simulator::Number::Uint;

template <typename T>
constexpr bool _crosses_lanes = (is_integral_v<T> && sizeof(T) <= 4 && !is_same_v<T, bool>) ||
                                is_same_v<T, float> || is_same_v<T, half>;
template <typename T, int N>
constexpr bool _crosses_lanes<vec<T, N>> = _crosses_lanes<T>;

template <typename T>
METAL_FUNC T _collective(simulator::Collective kind, simulator::Operation operation, T value,
                         uint source, int line) {
    const uint word = as_type<uint>(_Word<T>(value));
    return T(as_type<_Word<T>>(
        simulator::collective({kind, operation, _number<T>, line}, word, source)));
}
template <typename T, int N>
METAL_FUNC vec<T, N> _collective(simulator::Collective kind, simulator::Operation operation,
                                 vec<T, N> value, uint source, int line) {
    for (int i = 0; i < N; ++i)
        value[i] = _collective(kind, operation, T(value[i]), source, line);
    return value;
}

#define _COMBINING(name, kind, operation)                                                          \
    template <typename T, typename = enable_if_t<_crosses_lanes<T>>>                               \
    METAL_FUNC T name(T value, _LINE) {                                                            \
        return _collective(simulator::Collective::kind, simulator::Operation::operation, value, 0, \
                           line);                                                                  \
    }
_COMBINING(simd_sum, Reduce, Add)
_COMBINING(simd_product, Reduce, Multiply)
_COMBINING(simd_min, Reduce, Min)
_COMBINING(simd_max, Reduce, Max)
_COMBINING(simd_and, Reduce, And)
_COMBINING(simd_or, Reduce, Or)
_COMBINING(simd_xor, Reduce, Xor)
_COMBINING(simd_broadcast_first, Reduce, Load)
_COMBINING(simd_prefix_inclusive_sum, InclusivePrefix, Add)
_COMBINING(simd_prefix_inclusive_product, InclusivePrefix, Multiply)
_COMBINING(simd_prefix_exclusive_sum, ExclusivePrefix, Add)
_COMBINING(simd_prefix_exclusive_product, ExclusivePrefix, Multiply)

// `source` is the lane that `lane` reads, given argument `n`.
#define _SHUFFLE(name, source)                                                                     \
    template <typename T, typename = enable_if_t<_crosses_lanes<T>>>                               \
    METAL_FUNC T name(T value, ushort n, _LINE) {                                                  \
        const uint lane = simulator::lane();                                                       \
        return _collective(simulator::Collective::Shuffle, simulator::Operation::Load, value,      \
                           source, line);                                                          \
    }
_SHUFFLE(simd_shuffle, n)
_SHUFFLE(simd_broadcast, n)
_SHUFFLE(simd_shuffle_xor, lane ^ n)
_SHUFFLE(simd_shuffle_up, lane >= n ? lane - n : lane)
_SHUFFLE(simd_shuffle_down, lane + n < 32 ? lane + n : lane)
_SHUFFLE(simd_shuffle_rotate_up, (lane - n) % 32)
_SHUFFLE(simd_shuffle_rotate_down, (lane + n) % 32)
_SHUFFLE(quad_shuffle, lane / 4 * 4 + n % 4)
_SHUFFLE(quad_broadcast, lane / 4 * 4 + n % 4)
_SHUFFLE(quad_shuffle_xor, lane ^ n)

template <typename T, typename = enable_if_t<_crosses_lanes<T>>>
METAL_FUNC T quad_sum(T value, _LINE) {
    value += quad_shuffle_xor(value, 1, line);
    return value + quad_shuffle_xor(value, 2, line);
}

class simd_vote {
  public:
    typedef uint64_t vote_t;

    explicit constexpr simd_vote(vote_t bits = 0) : _bits(bits) {}
    explicit constexpr operator vote_t() const { return _bits; }
    bool all() const { return _bits == 0xffffffffu; }
    bool any() const { return _bits != 0; }

  private:
    vote_t _bits;
};

METAL_FUNC simd_vote simd_ballot(bool vote, _LINE) {
    return simd_vote(
        _collective(simulator::Collective::Ballot, simulator::Operation::Or, uint(vote), 0, line));
}
METAL_FUNC simd_vote simd_active_threads_mask(_LINE) {
    return simd_ballot(true, line);
}
METAL_FUNC bool simd_any(bool vote, _LINE) {
    return simd_ballot(vote, line).any();
}
METAL_FUNC bool simd_all(bool vote, _LINE) {
    return !simd_any(!vote, line);
}
METAL_FUNC bool simd_is_first(_LINE) {
    return simd_broadcast_first(simulator::lane(), line) == simulator::lane();
}

} // namespace metal
