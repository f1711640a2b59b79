// Scalars and vectors. Vectors are clang's own, as they are in Metal, which gives them swizzles and
// operators. Two things differ: source.py turns constructors into calls, and a comparison gives an
// integer vector whose true elements are -1.
#pragma once

#define __METAL_VERSION__ 310
#define METAL_FUNC inline __attribute__((always_inline))

typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t, uintptr_t;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t, ptrdiff_t, intptr_t;
typedef _Float16 half;

constexpr half operator""h(long double value) {
    return half(value);
}

template <typename To, typename From>
METAL_FUNC constexpr To as_type(From value) {
    return __builtin_bit_cast(To, value);
}

namespace metal {

template <typename T, int N>
using vec = T __attribute__((ext_vector_type(N)));

template <typename T>
constexpr int _width = 1;
template <typename T, int N>
constexpr int _width<vec<T, N>> = N;

template <typename T, int N, typename U>
METAL_FUNC constexpr void _append(vec<T, N> &vector, int &count, U part) {
    vector[count++] = T(part);
}
template <typename T, int N, typename U, int M>
METAL_FUNC constexpr void _append(vec<T, N> &vector, int &count, vec<U, M> part) {
    for (int i = 0; i < M; ++i)
        vector[count++] = T(part[i]);
}

template <typename T, int N>
METAL_FUNC constexpr vec<T, N> _construct() {
    return T(0);
}
template <typename T, int N, typename U>
METAL_FUNC constexpr auto _construct(U value) -> decltype(T(value), vec<T, N>()) {
    return T(value);
}
template <typename T, int N, typename U>
METAL_FUNC constexpr vec<T, N> _construct(vec<U, N> vector) {
    return __builtin_convertvector(vector, vec<T, N>);
}
template <typename T, int N, typename A, typename B, typename C = char[0], typename D = char[0]>
constexpr bool _fills = _width<A> + _width<B> + (sizeof(C) ? _width<C> : 0) + (sizeof(D) > 0) == N;
template <typename T, int N, typename A, typename B, typename... Rest>
METAL_FUNC constexpr vec<T, N> _construct(A a, B b, Rest... rest) {
    static_assert(_fills<T, N, A, B, Rest...>, "wrong number of elements for this vector");
    vec<T, N> vector = T(0);
    int count = 0;
    _append(vector, count, a);
    _append(vector, count, b);
    (void)(int[]){0, (_append(vector, count, rest), 0)...};
    return vector;
}

// bool2 to bool4.
template <int N>
struct _Mask {
    vec<uchar, N> set;

    _Mask() = default;
    template <typename T>
    METAL_FUNC _Mask(vec<T, N> truth) : set(_construct<uchar, N>(truth != T(0)) & uchar(1)) {}
    template <typename... Rest>
    METAL_FUNC _Mask(bool first, Rest... rest) : set(_construct<uchar, N>(first, bool(rest)...)) {}
    METAL_FUNC bool operator[](int i) const { return set[i]; }
};

template <typename T, size_t N>
struct array {
    T _elements[N];

    METAL_FUNC constexpr T &operator[](size_t i) { return _elements[i]; }
    METAL_FUNC constexpr const T &operator[](size_t i) const { return _elements[i]; }
    METAL_FUNC constexpr size_t size() const { return N; }
};

} // namespace metal

typedef metal::_Mask<2> bool2;
typedef metal::_Mask<3> bool3;
typedef metal::_Mask<4> bool4;

#define _VECTOR_TYPES(T)                                                                           \
    typedef metal::vec<T, 2> T##2;                                                                 \
    typedef metal::vec<T, 3> T##3;                                                                 \
    typedef metal::vec<T, 4> T##4;                                                                 \
    typedef T##2 packed_##T##2 __attribute__((aligned(sizeof(T))));                                \
    typedef T##4 packed_##T##4 __attribute__((aligned(sizeof(T))));

#define _FOR_FLOATS(F) F(float) F(half)
#define _FOR_INTEGERS(F) F(char) F(uchar) F(short) F(ushort) F(int) F(uint) F(long) F(ulong)

_FOR_FLOATS(_VECTOR_TYPES)
_FOR_INTEGERS(_VECTOR_TYPES)

#if SIMULATE_BFLOAT
#define __HAVE_BFLOAT__ 1
typedef __bf16 bfloat;
_VECTOR_TYPES(bfloat)
#endif
