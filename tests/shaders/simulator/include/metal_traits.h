// Limits, constants and type traits.
#pragma once

#include "metal_types.h"

#define INFINITY __builtin_inff()
#define HUGE_VALF __builtin_inff()
#define NAN __builtin_nanf("")
#define MAXFLOAT __FLT_MAX__
#define FLT_MAX __FLT_MAX__
#define FLT_MIN __FLT_MIN__
#define FLT_EPSILON __FLT_EPSILON__
#define HALF_MAX __FLT16_MAX__
#define HALF_MIN __FLT16_MIN__
#define MAXHALF __FLT16_MAX__
#define UCHAR_MAX 0xff
#define SHRT_MAX 0x7fff
#define SHRT_MIN (-SHRT_MAX - 1)
#define USHRT_MAX 0xffff
#define INT_MAX 0x7fffffff
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 0xffffffffu
#define LONG_MAX 0x7fffffffffffffffl
#define LONG_MIN (-LONG_MAX - 1)
#define ULONG_MAX 0xfffffffffffffffful
#define M_E_F 2.718281828459045f
#define M_LOG2E_F 1.442695040888963f
#define M_LN2_F 0.693147180559945f
#define M_LN10_F 2.302585092994046f
#define M_PI_F 3.141592653589793f
#define M_LOG10E_F 0.434294481903252f
#define M_PI_2_F 1.570796326794897f
#define M_PI_4_F 0.785398163397448f
#define M_1_PI_F 0.318309886183791f
#define M_2_PI_F 0.636619772367581f
#define M_2_SQRTPI_F 1.128379167095513f
#define M_SQRT2_F 1.414213562373095f
#define M_SQRT1_2_F 0.707106781186548f

namespace metal {

template <typename T>
struct numeric_limits {
    static constexpr bool is_signed = T(-1) < T(0);
    static constexpr T max() { return T(~0ul >> (64 - 8 * sizeof(T) + is_signed)); }
    static constexpr T min() { return T(~max()); }
    static constexpr T lowest() { return min(); }
};

#define _FLOAT_LIMITS(T, PREFIX)                                                                   \
    template <>                                                                                    \
    struct numeric_limits<T> {                                                                     \
        static constexpr T max() { return PREFIX##_MAX__; }                                        \
        static constexpr T min() { return PREFIX##_MIN__; }                                        \
        static constexpr T lowest() { return -PREFIX##_MAX__; }                                    \
        static constexpr T epsilon() { return PREFIX##_EPSILON__; }                                \
        static constexpr T infinity() { return T(INFINITY); }                                      \
        static constexpr T quiet_NaN() { return T(NAN); }                                          \
    };
_FLOAT_LIMITS(float, __FLT)
_FLOAT_LIMITS(half, __FLT16)

template <typename T, T Value>
struct integral_constant {
    static constexpr T value = Value;
    constexpr operator T() const { return Value; }
};
template <bool Value>
using bool_constant = integral_constant<bool, Value>;
typedef bool_constant<true> true_type;
typedef bool_constant<false> false_type;

template <typename A, typename B>
struct is_same : bool_constant<__is_same(A, B)> {};
template <typename A, typename B>
constexpr bool is_same_v = __is_same(A, B);
template <typename T>
constexpr bool is_integral_v = __is_integral(T);
template <typename T>
constexpr bool is_floating_point_v = __is_floating_point(T);
template <typename T>
constexpr bool is_signed_v = __is_signed(T);
template <typename T>
using remove_cv_t = __remove_cv(T);

template <bool Condition, typename T = void>
struct enable_if {};
template <typename T>
struct enable_if<true, T> {
    typedef T type;
};
template <bool Condition, typename T = void>
using enable_if_t = typename enable_if<Condition, T>::type;

template <bool Condition, typename Then, typename Else>
struct conditional {
    typedef Then type;
};
template <typename Then, typename Else>
struct conditional<false, Then, Else> {
    typedef Else type;
};
template <bool Condition, typename Then, typename Else>
using conditional_t = typename conditional<Condition, Then, Else>::type;

} // namespace metal
