// Metal's constants, and its math, integer and relational functions, for NVRTC.

#define INFINITY (::msl::as_type<float>(0x7f800000u))
#define NAN (::msl::as_type<float>(0x7fc00000u))
#define HUGE_VALF INFINITY
#define FLT_MAX 3.402823466e+38f
#define FLT_MIN 1.175494351e-38f
#define FLT_EPSILON 1.192092896e-7f
#define MAXFLOAT FLT_MAX
#define HALF_MAX (::msl::half(65504.0f))
#define MAXHALF HALF_MAX
#define UCHAR_MAX 255
#define SHRT_MAX 32767
#define SHRT_MIN (-SHRT_MAX - 1)
#define USHRT_MAX 65535
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295u
#define LONG_MAX 9223372036854775807l
#define LONG_MIN (-LONG_MAX - 1)
#define ULONG_MAX 18446744073709551615ul
#define M_E_F 2.718281828f
#define M_LOG2E_F 1.442695041f
#define M_LOG10E_F 0.434294482f
#define M_LN2_F 0.693147181f
#define M_LN10_F 2.302585093f
#define M_PI_F 3.141592654f
#define M_PI_2_F 1.570796327f
#define M_PI_4_F 0.785398163f
#define M_1_PI_F 0.318309886f
#define M_2_PI_F 0.636619772f
#define M_2_SQRTPI_F 1.128379167f
#define M_SQRT2_F 1.414213562f
#define M_SQRT1_2_F 0.707106781f

namespace msl {
namespace detail {

template <class... A>
using if_scalars = enable_if_t<((width<A> == 0) && ...)>;

// What a math function returns: a 16-bit float if every argument is one, else float.
template <class A, class... Rest>
using real = conditional_t<is_float16<A> && (is_same_v<A, Rest> && ...), A, float>;

// What `min(a, b)` returns.
template <class A, class B>
using common = conditional_t<is_same_v<A, B>, A, decltype(A() + B())>;

template <class T, class Bits, Bits Infinity, Bits Smallest, Bits Epsilon>
struct float_limits {
    static constexpr T infinity() { return as_type<T>(Infinity); }
    static constexpr T quiet_NaN() { return as_type<T>(Bits(Infinity | Smallest >> 1)); }
    static constexpr T max() { return as_type<T>(Bits(Infinity - 1)); }
    static constexpr T lowest() { return -max(); }
    static constexpr T min() { return as_type<T>(Smallest); }
    static constexpr T epsilon() { return as_type<T>(Epsilon); }
};

} // namespace detail

namespace metal {

template <class T>
struct numeric_limits {
    static constexpr T min() { return T(-1) < 0 ? T(1ul << (8 * sizeof(T) - 1)) : T(0); }
    static constexpr T max() { return T(~min()); }
    static constexpr T lowest() { return min(); }
};
template <>
struct numeric_limits<float> : detail::float_limits<float, uint, 0x7f800000, 0x800000, 0x34000000> {
};
template <>
struct numeric_limits<half> : detail::float_limits<half, ushort, 0x7c00, 0x400, 0x1400> {};
template <>
struct numeric_limits<bfloat> : detail::float_limits<bfloat, ushort, 0x7f80, 0x80, 0x3c00> {};

// Extends a function of scalars to vectors.
#define MSL_CALL_LANE(i, name) name(detail::lane<V, i>(a)...)
#define MSL_VECTORISED(name)                                                                       \
    template <class... A, class V = detail::vector_of<A...>>                                       \
    MSL_INLINE auto name(A... a) {                                                                 \
        MSL_RETURN_EACH(decltype(MSL_CALL_LANE(0, name)), MSL_CALL_LANE, name)                     \
    }

// Functions of floats, from an expression in x, y and z.
#define MSL_MATH1(name, expression)                                                                \
    template <class A, class = detail::if_scalars<A>>                                              \
    MSL_INLINE detail::real<A> name(A a) {                                                         \
        const float x = a;                                                                         \
        return expression;                                                                         \
    }                                                                                              \
    MSL_VECTORISED(name)
#define MSL_MATH2(name, expression)                                                                \
    template <class A, class B, class = detail::if_scalars<A, B>>                                  \
    MSL_INLINE detail::real<A, B> name(A a, B b) {                                                 \
        const float x = a, y = b;                                                                  \
        return expression;                                                                         \
    }                                                                                              \
    MSL_VECTORISED(name)
#define MSL_MATH3(name, expression)                                                                \
    template <class A, class B, class C, class = detail::if_scalars<A, B, C>>                      \
    MSL_INLINE detail::real<A, B, C> name(A a, B b, C c) {                                         \
        const float x = a, y = b, z = c;                                                           \
        return expression;                                                                         \
    }                                                                                              \
    MSL_VECTORISED(name)
#define MSL_TEST(name, expression)                                                                 \
    MSL_INLINE bool name(float x) {                                                                \
        return expression;                                                                         \
    }                                                                                              \
    MSL_VECTORISED(name)
#define MSL_INTEGER(name, expression)                                                              \
    template <class T, class = enable_if_t<is_integral_v<T>>>                                      \
    MSL_INLINE T name(T a) {                                                                       \
        constexpr int bits = 8 * sizeof(T);                                                        \
        const ulong x = ulong(a) & ~0ul >> (64 - bits);                                            \
        return T(expression);                                                                      \
    }                                                                                              \
    MSL_VECTORISED(name)

MSL_MATH1(acos, ::acosf(x))
MSL_MATH1(acosh, ::acoshf(x))
MSL_MATH1(asin, ::asinf(x))
MSL_MATH1(asinh, ::asinhf(x))
MSL_MATH1(atan, ::atanf(x))
MSL_MATH1(atanh, ::atanhf(x))
MSL_MATH1(ceil, ::ceilf(x))
MSL_MATH1(cos, ::cosf(x))
MSL_MATH1(cosh, ::coshf(x))
MSL_MATH1(cospi, ::cospif(x))
MSL_MATH1(exp, ::expf(x))
MSL_MATH1(exp2, ::exp2f(x))
MSL_MATH1(exp10, ::exp10f(x))
MSL_MATH1(fabs, ::fabsf(x))
MSL_MATH1(floor, ::floorf(x))
MSL_MATH1(fract, ::fminf(x - ::floorf(x), 0x1.fffffep-1f))
MSL_MATH1(log, ::logf(x))
MSL_MATH1(log2, ::log2f(x))
MSL_MATH1(log10, ::log10f(x))
MSL_MATH1(rint, ::rintf(x))
MSL_MATH1(round, ::roundf(x))
MSL_MATH1(rsqrt, ::rsqrtf(x))
MSL_MATH1(saturate, ::__saturatef(x))
MSL_MATH1(sign, x != x ? 0.0f : x == 0.0f ? x : ::copysignf(1.0f, x))
MSL_MATH1(sin, ::sinf(x))
MSL_MATH1(sinh, ::sinhf(x))
MSL_MATH1(sinpi, ::sinpif(x))
MSL_MATH1(sqrt, ::sqrtf(x))
MSL_MATH1(tan, ::tanf(x))
MSL_MATH1(tanh, ::tanhf(x))
MSL_MATH1(trunc, ::truncf(x))
MSL_MATH2(atan2, ::atan2f(x, y))
MSL_MATH2(copysign, ::copysignf(x, y))
MSL_MATH2(divide, x / y)
MSL_MATH2(fdim, ::fdimf(x, y))
MSL_MATH2(fmax, ::fmaxf(x, y))
MSL_MATH2(fmin, ::fminf(x, y))
MSL_MATH2(fmod, ::fmodf(x, y))
MSL_MATH2(ldexp, ::ldexpf(x, int(y)))
MSL_MATH2(pow, ::powf(x, y))
MSL_MATH2(powr, ::powf(x, y))
MSL_MATH2(step, y < x ? 0.0f : 1.0f)
MSL_MATH3(fma, ::fmaf(x, y, z))
MSL_MATH3(mix, x + (y - x) * z)
MSL_TEST(isfinite, ::fabsf(x) < INFINITY)
MSL_TEST(isinf, ::fabsf(x) == INFINITY)
MSL_TEST(isnan, x != x)
MSL_TEST(signbit, as_type<int>(x) < 0)
MSL_INTEGER(clz, bits == 64 ? ::__clzll(x) : ::__clz(x) - (32 - bits))
MSL_INTEGER(ctz, bits == 64 ? ::__clzll(::__brevll(x)) : ::min(::__clz(::__brev(x)), bits))
MSL_INTEGER(popcount, bits == 64 ? ::__popcll(x) : ::__popc(x))
MSL_INTEGER(reverse_bits, ::__brevll(x) >> (64 - bits))

namespace precise = metal;

namespace fast {
MSL_MATH1(cos, ::__cosf(x))
MSL_MATH1(exp, ::__expf(x))
MSL_MATH1(exp10, ::__exp10f(x))
MSL_MATH1(log, ::__logf(x))
MSL_MATH1(log2, ::__log2f(x))
MSL_MATH1(log10, ::__log10f(x))
MSL_MATH1(sin, ::__sinf(x))
MSL_MATH1(tan, ::__tanf(x))
MSL_MATH2(divide, ::__fdividef(x, y))
MSL_MATH2(pow, ::__powf(x, y))
MSL_MATH2(powr, ::__powf(x, y))
// Qualified lookup finds the rest there.
using namespace metal;
} // namespace fast

template <class T, class = detail::if_scalars<T>>
MSL_INLINE T abs(T x) {
    if constexpr (is_integral_v<T>)
        return x < 0 ? T(-x) : x;
    else
        return fabs(x);
}
template <class A, class B, class = detail::if_scalars<A, B>>
MSL_INLINE constexpr auto min(A a, B b) {
    typedef detail::common<A, B> T;
    if constexpr (is_integral_v<T>)
        return T(b) < T(a) ? T(b) : T(a);
    else
        return T(fmin(a, b));
}
template <class A, class B, class = detail::if_scalars<A, B>>
MSL_INLINE constexpr auto max(A a, B b) {
    typedef detail::common<A, B> T;
    if constexpr (is_integral_v<T>)
        return T(a) < T(b) ? T(b) : T(a);
    else
        return T(fmax(a, b));
}
template <class A, class B, class = detail::if_scalars<A, B>>
MSL_INLINE constexpr auto select(A a, B b, bool second) {
    return second ? detail::common<A, B>(b) : detail::common<A, B>(a);
}
MSL_INLINE int mulhi(int a, int b) {
    return ::__mulhi(a, b);
}
MSL_INLINE uint mulhi(uint a, uint b) {
    return ::__umulhi(a, b);
}
MSL_INLINE uint rotate(uint x, uint count) {
    return ::__funnelshift_l(x, x, count);
}
MSL_VECTORISED(abs)
MSL_VECTORISED(min)
MSL_VECTORISED(max)
MSL_VECTORISED(select)
MSL_VECTORISED(mulhi)
MSL_VECTORISED(rotate)

template <class T, class A, class B>
MSL_INLINE constexpr auto clamp(T x, A low, B high) {
    return min(max(x, low), high);
}
template <class T>
MSL_INLINE constexpr T min3(T a, T b, T c) {
    return min(min(a, b), c);
}
template <class T>
MSL_INLINE constexpr T max3(T a, T b, T c) {
    return max(max(a, b), c);
}
template <class T>
MSL_INLINE T extract_bits(T x, uint offset, uint count) {
    constexpr uint bits = 8 * sizeof(T);
    return count ? T(T(x << (bits - offset - count)) >> (bits - count)) : T(0);
}

template <class A, class B, class V = detail::vector_of<A, B>>
MSL_INLINE auto dot(A a, B b) {
    typename V::element sum = a.x * b.x;
#pragma unroll
    for (int i = 1; i < detail::width<V>; ++i)
        sum = fma(a[i], b[i], sum);
    return sum;
}
template <class V>
MSL_INLINE auto length_squared(V v) {
    return dot(v, v);
}
template <class V>
MSL_INLINE auto length(V v) {
    return sqrt(dot(v, v));
}
template <class V>
MSL_INLINE auto distance(V a, V b) {
    return length(a - b);
}
template <class V>
MSL_INLINE V normalize(V v) {
    return v * rsqrt(dot(v, v));
}

MSL_INLINE bool any(bool x) {
    return x;
}
MSL_INLINE bool all(bool x) {
    return x;
}
template <int N>
MSL_INLINE bool any(vec<bool, N> v) {
    return v.x | v.y | v[N - 2] | v[N - 1];
}
template <int N>
MSL_INLINE bool all(vec<bool, N> v) {
    return !any(!v);
}

} // namespace metal
} // namespace msl
