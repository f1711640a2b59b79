// Metal's scalar types for NVRTC. No CUDA header is included.
// All of the prelude and the shader stand in namespace msl, which hides CUDA's float4, exp and min.

#define MSL_INLINE __forceinline__
#define MSL_ENTRY MSL_INLINE
#define MSL_CONSTANT const
#define MSL_SHARED __shared__
#define MSL_SHARED_DECLARED(entry, name)

namespace msl {

typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t, uintptr_t;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t, ptrdiff_t, intptr_t;

namespace metal {

template <bool B, class T = void>
struct enable_if {};
template <class T>
struct enable_if<true, T> {
    typedef T type;
};
template <bool B, class T = void>
using enable_if_t = typename enable_if<B, T>::type;
template <bool B, class T, class F>
struct conditional {
    typedef T type;
};
template <class T, class F>
struct conditional<false, T, F> {
    typedef F type;
};
template <bool B, class T, class F>
using conditional_t = typename conditional<B, T, F>::type;
template <class A, class B>
constexpr bool is_same_v = false;
template <class A>
constexpr bool is_same_v<A, A> = true;
template <class A, class B>
struct is_same {
    static constexpr bool value = is_same_v<A, B>;
};
template <class T>
constexpr bool is_integral_v =
    !__is_class(T) && !is_same_v<T, float> && __is_convertible_to(T, int);

} // namespace metal

template <class To, class From>
MSL_INLINE constexpr To as_type(const From &from) {
    static_assert(sizeof(To) == sizeof(From), "as_type needs types of one size");
    return __builtin_bit_cast(To, from);
}

namespace detail {

using namespace metal;

// Rounds to nearest, ties to even, for constants and for cards without the instruction.
template <int Mantissa>
constexpr ushort round_to_16_bits(float x) {
    constexpr int bias = (1 << (14 - Mantissa)) - 1;
    constexpr uint infinity = (2 * bias + 1) << Mantissa;
    const uint bits = as_type<uint>(x), sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
    if (magnitude > 0x7f800000)
        return 0x7fff;
    const int exponent = int(magnitude >> 23) - 127 + bias;
    const int shift = 23 - Mantissa + (exponent < 1 ? 1 - exponent : 0);
    if (shift > 24 || magnitude < 0x800000)
        return sign;
    const uint full = (exponent < 1 ? 1 : exponent) << 23 | (magnitude & 0x7fffff);
    const uint rounded = (full + (1u << (shift - 1)) - 1 + (full >> shift & 1)) >> shift;
    return sign | (rounded < infinity ? rounded : infinity);
}

template <int Mantissa>
MSL_INLINE float widen(ushort bits) {
    float x = as_type<float>(uint(bits) << 16);
    if constexpr (Mantissa == 10)
        asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

template <int Mantissa>
MSL_INLINE ushort convert(float x) {
    ushort bits;
    if constexpr (Mantissa == 10)
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    else if constexpr (__CUDA_ARCH__ >= 800)
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    else
        bits = round_to_16_bits<Mantissa>(x);
    return bits;
}

// A 16-bit float. Each operation is done in float and rounded, which gives the same result.
template <int Mantissa>
struct float16 {
    ushort bits;

    float16() = default;
    template <class T, class = enable_if_t<__is_convertible_to(T, float)>>
    MSL_INLINE constexpr float16(T x)
        : bits(__builtin_is_constant_evaluated() ? round_to_16_bits<Mantissa>(float(x))
                                                 : convert<Mantissa>(float(x))) {}
    MSL_INLINE operator float() const { return widen<Mantissa>(bits); }
    MSL_INLINE constexpr float16 operator-() const {
        return as_type<float16>(ushort(bits ^ 0x8000));
    }
};

template <class T>
constexpr bool is_float16 = is_same_v<T, float16<10>> || is_same_v<T, float16<7>>;

// An operation stays in 16 bits if the other operand is an integer or of the same type. With a
// float it is the built-in one.
template <class A, class B>
using narrow = enable_if_t<is_float16<A> ? is_same_v<A, B> || is_integral_v<B>
                                         : is_integral_v<A> && is_float16<B>,
                           conditional_t<is_float16<A>, A, B>>;

#define MSL_OPERATOR(op)                                                                           \
    template <class A, class B, class R = narrow<A, B>>                                            \
    MSL_INLINE R operator op(A a, B b) {                                                           \
        return float(R(a)) op float(R(b));                                                         \
    }                                                                                              \
    template <int Mantissa, class B>                                                               \
    MSL_INLINE float16<Mantissa> &operator op## = (float16<Mantissa> & a, B b) {                   \
        return a = a op b;                                                                         \
    }
MSL_OPERATOR(+)
MSL_OPERATOR(-)
MSL_OPERATOR(*)
MSL_OPERATOR(/)
#undef MSL_OPERATOR

// A kernel's parameter for `constant T &`. The bridge takes any of 8 bytes for a pointer.
template <class T, bool = sizeof(T) == 8>
struct by_value {
    T value;
    MSL_INLINE const T &get() const { return value; }
};
template <class T>
struct by_value<T, true> {
    struct {
        uchar bytes[8];
    } value;
    uchar padding;
    MSL_INLINE T get() const { return as_type<T>(value); }
};

} // namespace detail

typedef detail::float16<10> half;
typedef detail::float16<7> bfloat;

} // namespace msl
