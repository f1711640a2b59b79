// Math, integer, relational and geometric functions. `fast` is as exact as `precise`, but for NaN.
#pragma once

#include "metal_types.h"

// Defines a function of one to three vectors from the function of their elements.
#define _EACH(R, N, call)                                                                          \
    {                                                                                              \
        vec<R, N> result;                                                                          \
        _Pragma("unroll") for (int i = 0; i < N; ++i) result[i] = call;                            \
        return result;                                                                             \
    }
#define _VECTOR1(T, N, f) METAL_FUNC T##N f(T##N x) _EACH(T, N, f(T(x[i])))
#define _VECTOR2(T, N, f) METAL_FUNC T##N f(T##N x, T##N y) _EACH(T, N, f(T(x[i]), T(y[i])))
#define _VECTOR3(T, N, f)                                                                          \
    METAL_FUNC T##N f(T##N x, T##N y, T##N z) _EACH(T, N, f(T(x[i]), T(y[i]), T(z[i])))
#define _VECTOR_TEST(T, N, f) METAL_FUNC bool##N f(T##N x) _EACH(int, N, f(T(x[i])))
#define _WIDTHS(F, T, ...) F(T, 2, __VA_ARGS__) F(T, 3, __VA_ARGS__) F(T, 4, __VA_ARGS__)

#define _UNARY(T, f, value)                                                                        \
    METAL_FUNC T f(T x) {                                                                          \
        return T(value);                                                                           \
    }                                                                                              \
    _WIDTHS(_VECTOR1, T, f)
#define _BINARY(T, f, value)                                                                       \
    METAL_FUNC T f(T x, T y) {                                                                     \
        return T(value);                                                                           \
    }                                                                                              \
    _WIDTHS(_VECTOR2, T, f)
#define _TERNARY(T, f, value)                                                                      \
    METAL_FUNC T f(T x, T y, T z) {                                                                \
        return T(value);                                                                           \
    }                                                                                              \
    _WIDTHS(_VECTOR3, T, f)
#define _TEST(T, f, value)                                                                         \
    METAL_FUNC bool f(T x) {                                                                       \
        return value;                                                                              \
    }                                                                                              \
    _WIDTHS(_VECTOR_TEST, T, f)
#define _LIBM1(T, name) _UNARY(T, name, __builtin_##name##f(x))
#define _LIBM2(T, name) _BINARY(T, name, __builtin_##name##f(x, y))

// clang-format off
#define _MATH(T, MIN, MAX)                                                                         \
    _LIBM1(T, exp) _LIBM1(T, exp2) _LIBM1(T, exp10) _LIBM1(T, log) _LIBM1(T, log2)                 \
    _LIBM1(T, log10) _LIBM1(T, sqrt) _LIBM1(T, sin) _LIBM1(T, cos) _LIBM1(T, tan) _LIBM1(T, asin)  \
    _LIBM1(T, acos) _LIBM1(T, atan) _LIBM1(T, sinh) _LIBM1(T, cosh) _LIBM1(T, tanh)                \
    _LIBM1(T, floor) _LIBM1(T, ceil) _LIBM1(T, trunc) _LIBM1(T, round) _LIBM1(T, rint)             \
    _LIBM1(T, fabs) _LIBM2(T, pow) _LIBM2(T, atan2) _LIBM2(T, fmod)                                \
    _LIBM2(T, copysign) _LIBM2(T, fdim) _LIBM1(T, acosh) _LIBM1(T, asinh) _LIBM1(T, atanh)         \
    _UNARY(T, abs, __builtin_fabsf(x))                                                             \
    _UNARY(T, sinpi, __builtin_sinl(3.14159265358979323846L * x))                                  \
    _UNARY(T, cospi, __builtin_cosl(3.14159265358979323846L * x))                                  \
    _UNARY(T, rsqrt, 1.0f / __builtin_sqrtf(x))                                                    \
    _UNARY(T, fract, __builtin_fminf(x - __builtin_floorf(x), 0.99999994f   ))                     \
    _UNARY(T, saturate, MIN(MAX(x, 0.0f), 1.0f))                                                   \
    _UNARY(T, sign, x > T(0) ? T(1) : x < T(0) ? T(-1) : x == x ? x : T(0))                        \
    _BINARY(T, powr, __builtin_powf(x, y))                                                         \
    _BINARY(T, divide, x / y)                                                                      \
    _BINARY(T, min, MIN(x, y)) _BINARY(T, fmin, MIN(x, y))                                         \
    _BINARY(T, max, MAX(x, y)) _BINARY(T, fmax, MAX(x, y))                                         \
    _BINARY(T, step, y < x ? 0 : 1)                                                                \
    _TERNARY(T, fma, __builtin_fmaf(x, y, z))                                                      \
    _TERNARY(T, mix, x + (y - x) * z)                                                              \
    _TERNARY(T, clamp, MIN(MAX(x, y), z))                                                          \
    METAL_FUNC T ldexp(T x, int exponent) { return T(__builtin_ldexpf(x, exponent)); }

#define _GEOMETRIC(T, N, ...)                                                                      \
    METAL_FUNC T dot(T##N x, T##N y) {                                                             \
        T sum = x[0] * y[0];                                                                       \
        _Pragma("unroll") for (int i = 1; i < N; ++i) sum += x[i] * y[i];                          \
        return sum;                                                                                \
    }                                                                                              \
    METAL_FUNC T length_squared(T##N x) { return dot(x, x); }                                      \
    METAL_FUNC T length(T##N x) { return sqrt(dot(x, x)); }                                        \
    METAL_FUNC T distance(T##N x, T##N y) { return length(x - y); }                                \
    METAL_FUNC T##N normalize(T##N x) { return x * rsqrt(dot(x, x)); }

#define _VECTOR_SELECT(T, N, ...)                                                                  \
    METAL_FUNC T##N select(T##N x, T##N y, bool##N take_y) _EACH(T, N, take_y[i] ? y[i] : x[i])

#define _COMMON(T)                                                                                 \
    METAL_FUNC T select(T x, T y, bool take_y) { return take_y ? y : x; }                          \
    _WIDTHS(_VECTOR_SELECT, T, )                                                                   \
    _TERNARY(T, min3, min(min(x, y), z))                                                           \
    _TERNARY(T, max3, max(max(x, y), z))

#define _FLOAT(T)                                                                                  \
    _MATH(T, __builtin_fminf, __builtin_fmaxf) _COMMON(T) _WIDTHS(_GEOMETRIC, T, )                 \
    _TEST(T, isnan, __builtin_isnan(float(x)))                                                     \
    _TEST(T, isinf, __builtin_isinf(float(x)))                                                     \
    _TEST(T, isfinite, __builtin_isfinite(float(x)))                                               \
    _TEST(T, isnormal, __builtin_isnormal(x))                                                      \
    _TEST(T, signbit, __builtin_signbit(float(x)))

#define _UNSIGNED(T, x) static_cast<__make_unsigned(T)>(x)
#define _INTEGER(T)                                                                                \
    _UNARY(T, abs, x < 0 ? 0 - _UNSIGNED(T, x) : x)                                                \
    _UNARY(T, popcount, __builtin_popcountg(_UNSIGNED(T, x)))                                      \
    _UNARY(T, clz, __builtin_clzg(_UNSIGNED(T, x), int(8 * sizeof(T))))                            \
    _UNARY(T, ctz, __builtin_ctzg(_UNSIGNED(T, x), int(8 * sizeof(T))))                            \
    _UNARY(T, reverse_bits, __builtin_elementwise_bitreverse(x))                                   \
    _BINARY(T, min, x < y ? x : y)                                                                 \
    _BINARY(T, max, x > y ? x : y)                                                                 \
    _BINARY(T, rotate, __builtin_elementwise_fshl(x, x, y))                                        \
    _BINARY(T, mulhi, (__int128(x) * y) >> (8 * sizeof(T)))                                        \
    _TERNARY(T, clamp, min(max(x, y), z))                                                          \
    METAL_FUNC T extract_bits(T x, uint offset, uint bits) {                                       \
        return bits ? T(ulong(x) << (8 * sizeof(T) - offset - bits)) >> (8 * sizeof(T) - bits) : 0;\
    }                                                                                              \
    _COMMON(T)

#define _MASK(N)                                                                                   \
    METAL_FUNC bool any(bool##N x) { return __builtin_reduce_or(x.set); }                          \
    METAL_FUNC bool all(bool##N x) { return __builtin_reduce_and(x.set); }

namespace metal {

_FOR_FLOATS(_FLOAT)
_FOR_INTEGERS(_INTEGER)
METAL_FUNC bool any(bool x) { return x; }
METAL_FUNC bool all(bool x) { return x; }
_MASK(2) _MASK(3) _MASK(4)

// Metal has these variants for float alone. The fast ones are undefined for NaN, so here it spreads.
namespace fast { _MATH(float, __builtin_elementwise_minimum, __builtin_elementwise_maximum) }
namespace precise { _MATH(float, __builtin_fminf, __builtin_fmaxf) }

} // namespace metal
// clang-format on
