// Metal's barriers, SIMD-group functions and atomics, for NVRTC. A SIMD group is a warp.
//
// MSL_WHOLE_SIMD_GROUPS promises that all 32 lanes reach every SIMD-group function. Without it,
// reductions first look for lanes that have returned, or that the threadgroup never had.

namespace msl {
namespace detail {

constexpr uint all_lanes = 0xffffffff;

MSL_INLINE uint lane_id() {
    uint lane;
    asm("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane;
}

MSL_INLINE uint live_lanes() {
    return MSL_WHOLE_SIMD_GROUPS ? all_lanes : ::__ballot_sync(all_lanes, true);
}

enum class route { index, up, down, butterfly };

// Moves any scalar or vector between lanes, 32 bits at a time.
template <route Route, class T>
MSL_INLINE T shuffle(T value, uint operand) {
    if constexpr (sizeof(T) == 4) {
        const uint word = as_type<uint>(value);
        return as_type<T>(Route == route::index  ? ::__shfl_sync(all_lanes, word, operand)
                          : Route == route::up   ? ::__shfl_up_sync(all_lanes, word, operand)
                          : Route == route::down ? ::__shfl_down_sync(all_lanes, word, operand)
                                                 : ::__shfl_xor_sync(all_lanes, word, operand));
    } else if constexpr (sizeof(T) < 4) {
        typedef conditional_t<sizeof(T) == 1, uchar, ushort> Bits;
        return as_type<T>(Bits(shuffle<Route>(uint(as_type<Bits>(value)), operand)));
    } else {
        auto words = as_type<array<uint, sizeof(T) / 4>>(value);
#pragma unroll
        for (uint i = 0; i < sizeof(T) / 4; ++i)
            words[i] = shuffle<Route>(words[i], operand);
        return as_type<T>(words);
    }
}

// Combines the values of the `live` lanes below `end`, one by one, starting from `identity`.
template <class Op, class T>
MSL_INLINE T fold(T value, uint live, uint end, T identity) {
    for (; live; live &= live - 1) {
        const T other = shuffle<route::index>(value, ctz(live));
        identity = ctz(live) < end ? Op::apply(identity, other) : identity;
    }
    return identity;
}

// Integers in the order of the floats that they stand for. The map is its own inverse.
MSL_INLINE int ordered(int bits) {
    return bits ^ (bits >> 31 & 0x7fffffff);
}

template <class Op, class T>
MSL_INLINE T reduce(T value) {
    const uint live = live_lanes();
    if (live != all_lanes)
        return fold<Op>(value, live & (live - 1), 32, shuffle<route::index>(value, ctz(live)));
#if __CUDA_ARCH__ >= 800
    if constexpr (Op::has_instruction && is_integral_v<T> && sizeof(T) <= 4)
        return T(Op::instruction(+value));
    if constexpr (Op::losing_nan != 0 && is_same_v<T, float>) {
        const int key = ordered(isnan(value) ? Op::losing_nan : as_type<int>(value));
        return as_type<float>(ordered(Op::instruction(key)));
    }
#endif
#pragma unroll
    for (uint distance = 16; distance > 0; distance /= 2)
        value = Op::apply(value, shuffle<route::butterfly>(value, distance));
    return value;
}

template <class Op, bool Inclusive, class T>
MSL_INLINE T scan(T value, T identity) {
    const uint live = live_lanes(), lane = lane_id();
    if (live != all_lanes)
        return fold<Op>(value, live, lane + Inclusive, identity);
    const T own = value;
#pragma unroll
    for (uint distance = 1; distance < 32; distance *= 2) {
        const T below = shuffle<route::up>(value, distance);
        value = lane >= distance ? Op::apply(below, value) : value;
    }
    if constexpr (Inclusive) {
        return value;
    } else if constexpr (Op::has_instruction && is_integral_v<T>) {
        return value - own; // a sum of integers, which is exact
    } else {
        const T below = shuffle<route::up>(value, 1);
        return lane ? below : identity;
    }
}

// `nan` is the bits of the NaN that loses to every float, where `ordered` keys can serve.
#define MSL_REDUCTION(name, expression, has, operation, nan)                                       \
    struct name {                                                                                  \
        static constexpr bool has_instruction = has;                                               \
        static constexpr int losing_nan = nan;                                                     \
        template <class T>                                                                         \
        static MSL_INLINE T apply(T a, T b) {                                                      \
            return expression;                                                                     \
        }                                                                                          \
        template <class T>                                                                         \
        static MSL_INLINE T instruction(T x) {                                                     \
            return __reduce_##operation##_sync(all_lanes, x);                                      \
        }                                                                                          \
    };
MSL_REDUCTION(sum_op, a + b, true, add, 0)
MSL_REDUCTION(product_op, (a * b), false, add, 0)
MSL_REDUCTION(min_op, metal::min(a, b), true, min, 0x7fffffff)
MSL_REDUCTION(max_op, metal::max(a, b), true, max, -1)
MSL_REDUCTION(and_op, (a & b), true, and, 0)
MSL_REDUCTION(or_op, a | b, true, or, 0)
MSL_REDUCTION(xor_op, a ^ b, true, xor, 0)

template <class T>
struct same {
    typedef T type;
};
template <class T>
using operand = typename same<T>::type;

} // namespace detail

namespace metal {

enum class mem_flags { mem_none, mem_device, mem_threadgroup, mem_texture = 4 };
constexpr mem_flags operator|(mem_flags a, mem_flags b) {
    return mem_flags(int(a) | int(b));
}

MSL_INLINE void threadgroup_barrier(mem_flags) {
    ::__syncthreads();
}
MSL_INLINE void simdgroup_barrier(mem_flags) {
    ::__syncwarp();
}

#define MSL_SHUFFLE(name, how, operand)                                                            \
    template <class T>                                                                             \
    MSL_INLINE T name(T value, uint n) {                                                           \
        return detail::shuffle<detail::route::how>(value, operand);                                \
    }
MSL_SHUFFLE(simd_shuffle, index, n)
MSL_SHUFFLE(simd_broadcast, index, n)
MSL_SHUFFLE(simd_shuffle_up, up, n)
MSL_SHUFFLE(simd_shuffle_down, down, n)
MSL_SHUFFLE(simd_shuffle_xor, butterfly, n)
MSL_SHUFFLE(simd_shuffle_rotate_up, index, detail::lane_id() - n)
MSL_SHUFFLE(simd_shuffle_rotate_down, index, detail::lane_id() + n)
MSL_SHUFFLE(quad_shuffle, index, (detail::lane_id() & ~3u) | (n & 3))
MSL_SHUFFLE(quad_broadcast, index, (detail::lane_id() & ~3u) | (n & 3))
MSL_SHUFFLE(quad_shuffle_xor, butterfly, n)

template <class T>
MSL_INLINE T simd_broadcast_first(T value) {
    return simd_shuffle(value, ctz(detail::live_lanes()));
}
template <class T>
MSL_INLINE T quad_sum(T value) {
    value = value + simd_shuffle_xor(value, 1);
    return value + simd_shuffle_xor(value, 2);
}

#define MSL_COLLECTIVE(name, ...)                                                                  \
    template <class T, class = detail::if_scalars<T>>                                              \
    MSL_INLINE T name(T value) {                                                                   \
        return detail::__VA_ARGS__;                                                                \
    }                                                                                              \
    MSL_VECTORISED(name)
MSL_COLLECTIVE(simd_sum, reduce<detail::sum_op>(value))
MSL_COLLECTIVE(simd_product, reduce<detail::product_op>(value))
MSL_COLLECTIVE(simd_min, reduce<detail::min_op>(value))
MSL_COLLECTIVE(simd_max, reduce<detail::max_op>(value))
MSL_COLLECTIVE(simd_and, reduce<detail::and_op>(value))
MSL_COLLECTIVE(simd_or, reduce<detail::or_op>(value))
MSL_COLLECTIVE(simd_xor, reduce<detail::xor_op>(value))
MSL_COLLECTIVE(simd_prefix_inclusive_sum, scan<detail::sum_op, true>(value, T(0)))
MSL_COLLECTIVE(simd_prefix_exclusive_sum, scan<detail::sum_op, false>(value, T(0)))
MSL_COLLECTIVE(simd_prefix_inclusive_product, scan<detail::product_op, true>(value, T(1)))
MSL_COLLECTIVE(simd_prefix_exclusive_product, scan<detail::product_op, false>(value, T(1)))

struct simd_vote {
    typedef ulong vote_t;
    vote_t bits;
    MSL_INLINE constexpr explicit simd_vote(vote_t bits = 0) : bits(bits) {}
    MSL_INLINE constexpr explicit operator vote_t() const { return bits; }
    MSL_INLINE constexpr bool all() const { return uint(bits) == detail::all_lanes; }
    MSL_INLINE constexpr bool any() const { return bits != 0; }
};

MSL_INLINE simd_vote simd_ballot(bool x) {
    return simd_vote(::__ballot_sync(detail::all_lanes, x));
}
MSL_INLINE simd_vote simd_active_threads_mask() {
    return simd_vote(detail::live_lanes());
}
MSL_INLINE bool simd_all(bool x) {
    return ::__all_sync(detail::all_lanes, x);
}
MSL_INLINE bool simd_any(bool x) {
    return ::__any_sync(detail::all_lanes, x);
}
MSL_INLINE bool simd_is_first() {
    return detail::lane_id() == ctz(detail::live_lanes());
}

enum memory_order { memory_order_relaxed };

template <class T>
struct atomic {
    T value;
};
typedef atomic<int> atomic_int;
typedef atomic<uint> atomic_uint;
typedef atomic<float> atomic_float;

template <class T>
MSL_INLINE T atomic_load_explicit(const volatile atomic<T> *object, memory_order) {
    return object->value;
}
template <class T>
MSL_INLINE void atomic_store_explicit(volatile atomic<T> *object, detail::operand<T> x,
                                      memory_order) {
    object->value = x;
}

#define MSL_ATOMIC(name, function, argument)                                                       \
    template <class T>                                                                             \
    MSL_INLINE T name(volatile atomic<T> *object, detail::operand<T> x, memory_order) {            \
        return ::function(const_cast<T *>(&object->value), argument);                              \
    }
MSL_ATOMIC(atomic_exchange_explicit, atomicExch, x)
MSL_ATOMIC(atomic_fetch_add_explicit, atomicAdd, x)
MSL_ATOMIC(atomic_fetch_sub_explicit, atomicAdd, -x)
MSL_ATOMIC(atomic_fetch_min_explicit, atomicMin, x)
MSL_ATOMIC(atomic_fetch_max_explicit, atomicMax, x)
MSL_ATOMIC(atomic_fetch_and_explicit, atomicAnd, x)
MSL_ATOMIC(atomic_fetch_or_explicit, atomicOr, x)
MSL_ATOMIC(atomic_fetch_xor_explicit, atomicXor, x)

template <class T>
MSL_INLINE bool atomic_compare_exchange_weak_explicit(volatile atomic<T> *object, T *expected,
                                                      detail::operand<T> desired, memory_order,
                                                      memory_order) {
    const uint wanted = as_type<uint>(*expected);
    const uint found = ::atomicCAS((uint *)&object->value, wanted, as_type<uint>(desired));
    *expected = as_type<T>(found);
    return found == wanted;
}

} // namespace metal
} // namespace msl
