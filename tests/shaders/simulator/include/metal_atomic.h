// Atomics on 32-bit words. Relaxed is the only order that Metal 3.1 has.
#pragma once

#include "metal_simd.h"

namespace metal {

enum memory_order { memory_order_relaxed };

template <typename T>
class atomic {
    static_assert(sizeof(T) == 4, "the simulator has 32-bit atomics only");
    T _word;

  public:
    typedef T _value;

    atomic() = default;
    atomic(const atomic &) = delete;
    atomic &operator=(const atomic &) = delete;
};

typedef atomic<int> atomic_int;
typedef atomic<uint> atomic_uint;
typedef atomic<float> atomic_float;

template <typename A, typename T = typename A::_value>
METAL_FUNC T _atomic(simulator::Operation operation, A *object, typename A::_value operand) {
    return as_type<T>(
        simulator::atomic(operation, _number<T>, uintptr_t(object), as_type<uint>(operand)));
}

#define _FETCH(name, operation, operand, allowed)                                                  \
    template <typename A, typename T = typename A::_value, typename = enable_if_t<allowed>>        \
    METAL_FUNC T name(A *object, typename A::_value value, memory_order) {                         \
        return _atomic(simulator::Operation::operation, object, operand);                          \
    }
_FETCH(atomic_exchange_explicit, Exchange, value, true)
_FETCH(atomic_fetch_add_explicit, Add, value, true)
_FETCH(atomic_fetch_sub_explicit, Add, -value, true)
_FETCH(atomic_fetch_min_explicit, Min, value, is_integral_v<T>)
_FETCH(atomic_fetch_max_explicit, Max, value, is_integral_v<T>)
_FETCH(atomic_fetch_and_explicit, And, value, is_integral_v<T>)
_FETCH(atomic_fetch_or_explicit, Or, value, is_integral_v<T>)
_FETCH(atomic_fetch_xor_explicit, Xor, value, is_integral_v<T>)

template <typename A>
METAL_FUNC typename A::_value atomic_load_explicit(A *object, memory_order) {
    return _atomic(simulator::Operation::Load, object, 0);
}

template <typename A>
METAL_FUNC void atomic_store_explicit(A *object, typename A::_value value, memory_order) {
    _atomic(simulator::Operation::Exchange, object, value);
}

// No other thread runs between the load and the store.
template <typename A, typename T = typename A::_value>
METAL_FUNC bool atomic_compare_exchange_weak_explicit(A *object, typename A::_value *expected,
                                                      typename A::_value desired, memory_order,
                                                      memory_order) {
    const T found = atomic_load_explicit(object, memory_order_relaxed);
    const bool equal = as_type<uint>(found) == as_type<uint>(*expected);
    if (equal)
        atomic_store_explicit(object, desired, memory_order_relaxed);
    *expected = found;
    return equal;
}

} // namespace metal
