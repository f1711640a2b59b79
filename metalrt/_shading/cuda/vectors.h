// Metal's vector types and their operators, for NVRTC.

namespace msl {
namespace metal {

template <class T, int N, bool Packed = false>
struct vec;

} // namespace metal

namespace detail {

template <class T, int N>
struct components;
template <class T>
struct components<T, 2> {
    T x, y;
};
template <class T>
struct components<T, 3> {
    T x, y, z;
};
template <class T>
struct components<T, 4> {
    T x, y, z, w;
};

// The number of components, or 0 for a scalar.
template <class T>
constexpr int width = 0;
template <class T, int N, bool P>
constexpr int width<vec<T, N, P>> = N;
template <class... T>
constexpr int total_width = ((width<T> ? width<T> : 1) + ... + 0);

// Component I of several scalars and vectors laid end to end.
template <int I, class A, class... Rest>
MSL_INLINE constexpr auto nth(A a, Rest... rest) {
    if constexpr (I >= total_width<A>)
        return nth<I - total_width<A>>(rest...);
    else if constexpr (width<A> == 0)
        return a;
    else if constexpr (I == 0)
        return a.x;
    else if constexpr (I == 1)
        return a.y;
    else if constexpr (I == 2)
        return a.z;
    else
        return a.w;
}

template <class T, int N, class... A>
MSL_INLINE constexpr components<T, N> gather(A... a) {
    if constexpr (N == 2)
        return {T(nth<0>(a...)), T(nth<1>(a...))};
    else if constexpr (N == 3)
        return {T(nth<0>(a...)), T(nth<1>(a...)), T(nth<2>(a...))};
    else
        return {T(nth<0>(a...)), T(nth<1>(a...)), T(nth<2>(a...)), T(nth<3>(a...))};
}

// What `v.zx` becomes on the left of an assignment.
template <class V, class Part, int... I>
struct swizzled {
    V &whole;
    MSL_INLINE void operator=(Part part) {
        int next = 0;
        ((whole[I] = part[next++]), ...);
    }
#define MSL_OPERATOR(op)                                                                           \
    MSL_INLINE void operator op## = (Part part) {                                                  \
        *this = Part(whole[I]...) op part;                                                         \
    }
    MSL_OPERATOR(+)
    MSL_OPERATOR(-)
    MSL_OPERATOR(*)
    MSL_OPERATOR(/)
    MSL_OPERATOR(&)
    MSL_OPERATOR(|)
    MSL_OPERATOR(^)
    MSL_OPERATOR(<<)
    MSL_OPERATOR(>>)
#undef MSL_OPERATOR
};

} // namespace detail

namespace metal {

// Aligned as in Metal, so that a float4 moves in one 16-byte access.
template <class T, int N, bool Packed>
struct alignas(sizeof(T) * (Packed   ? 1
                            : N == 3 ? 4
                                     : N)) vec : detail::components<T, N> {
    typedef T element;
    typedef detail::components<T, N> base;

    vec() = default;
    template <class A, enable_if_t<detail::width<A> == 0 && __is_convertible_to(A, T), int> = 0>
    MSL_INLINE constexpr vec(A a) : base(detail::gather<T, N>(a, a, a, a)) {}
    MSL_INLINE constexpr vec(vec<T, N, !Packed> a) : base(detail::gather<T, N>(a)) {}
    template <class U, bool P, enable_if_t<!is_same_v<U, T>, int> = 0>
    MSL_INLINE constexpr explicit vec(vec<U, N, P> a) : base(detail::gather<T, N>(a)) {}
    template <class... A,
              enable_if_t<(sizeof...(A) > 1) && detail::total_width<A...> == N, int> = 0>
    MSL_INLINE constexpr vec(A... a) : base(detail::gather<T, N>(a...)) {}

    MSL_INLINE T &operator[](int i) { return (&this->x)[i]; }
    MSL_INLINE const T &operator[](int i) const { return (&this->x)[i]; }
    // The copy is const, so that a store into it is refused and not lost.
    template <int... I>
    MSL_INLINE constexpr const vec<T, sizeof...(I)> swizzle() const {
        return {detail::nth<I>(*this)...};
    }
    template <int... I>
    MSL_INLINE auto assign_swizzle() {
        static_assert(((I < N) && ...), "the vector has no such component");
        return detail::swizzled<vec, vec<T, sizeof...(I)>, I...>{*this};
    }
#define MSL_SWIZZLE(name, ...)                                                                     \
    MSL_INLINE constexpr decltype(auto) msl_read_##name() const {                                  \
        return swizzle<__VA_ARGS__>();                                                             \
    }                                                                                              \
    MSL_INLINE auto msl_write_##name() {                                                           \
        return assign_swizzle<__VA_ARGS__>();                                                      \
    }
    MSL_SWIZZLES // those that the source uses
#undef MSL_SWIZZLE
};

} // namespace metal

namespace detail {

// The plain vector type of the first argument that is a vector. It has no `type` if none is.
template <class... A>
struct first_vector {};
template <class A, class... Rest>
struct first_vector<A, Rest...> : first_vector<Rest...> {};
template <class T, int N, bool P, class... Rest>
struct first_vector<vec<T, N, P>, Rest...> {
    typedef vec<T, N> type;
};
template <class... A>
using vector_of = typename first_vector<A...>::type;

// Component I of an argument to an operation on V. A scalar stands for each component.
template <class V, int I, class A>
MSL_INLINE constexpr auto lane(A a) {
    if constexpr (width<A> == 0)
        return typename V::element(a);
    else
        return nth<I>(a);
}

} // namespace detail

// Returns the vector of `Element`s that `LANE(i, ...)` gives, as wide as V.
#define MSL_RETURN_EACH(Element, LANE, ...)                                                        \
    typedef metal::vec<Element, detail::width<V>> R;                                               \
    if constexpr (detail::width<V> == 2)                                                           \
        return R(LANE(0, __VA_ARGS__), LANE(1, __VA_ARGS__));                                      \
    else if constexpr (detail::width<V> == 3)                                                      \
        return R(LANE(0, __VA_ARGS__), LANE(1, __VA_ARGS__), LANE(2, __VA_ARGS__));                \
    else                                                                                           \
        return R(LANE(0, __VA_ARGS__), LANE(1, __VA_ARGS__), LANE(2, __VA_ARGS__),                 \
                 LANE(3, __VA_ARGS__));

namespace metal {

#define MSL_UNARY_LANE(i, op) op detail::lane<V, i>(a)
#define MSL_UNARY(Element, op)                                                                     \
    template <class A, class V = detail::vector_of<A>>                                             \
    MSL_INLINE constexpr auto operator op(A a) {                                                   \
        MSL_RETURN_EACH(Element, MSL_UNARY_LANE, op)                                               \
    }
#define MSL_BINARY_LANE(i, op) detail::lane<V, i>(a) op detail::lane<V, i>(b)
#define MSL_BINARY(Element, op)                                                                    \
    template <class A, class B, class V = detail::vector_of<A, B>>                                 \
    MSL_INLINE constexpr auto operator op(A a, B b) {                                              \
        MSL_RETURN_EACH(Element, MSL_BINARY_LANE, op)                                              \
    }
#define MSL_ARITHMETIC(op)                                                                         \
    MSL_BINARY(typename V::element, op)                                                            \
    template <class T, int N, bool P, class B>                                                     \
    MSL_INLINE constexpr vec<T, N, P> &operator op## = (vec<T, N, P> & a, B b) {                   \
        return a = a op b;                                                                         \
    }

MSL_UNARY(typename V::element, +)
MSL_UNARY(typename V::element, -)
MSL_UNARY(typename V::element, ~)
MSL_UNARY(bool, !)
MSL_ARITHMETIC(+)
MSL_ARITHMETIC(-)
MSL_ARITHMETIC(*)
MSL_ARITHMETIC(/)
MSL_ARITHMETIC(%)
MSL_ARITHMETIC(&)
MSL_ARITHMETIC(|)
MSL_ARITHMETIC(^)
MSL_ARITHMETIC(<<)
MSL_ARITHMETIC(>>)
MSL_BINARY(bool, ==)
MSL_BINARY(bool, !=)
MSL_BINARY(bool, <)
MSL_BINARY(bool, <=)
MSL_BINARY(bool, >)
MSL_BINARY(bool, >=)
MSL_BINARY(bool, &&)
MSL_BINARY(bool, ||)

template <class T, int N>
using packed_vec = vec<T, N, true>;

template <class T, size_t N>
struct array {
    T elements[N];
    MSL_INLINE constexpr T &operator[](size_t i) { return elements[i]; }
    MSL_INLINE constexpr const T &operator[](size_t i) const { return elements[i]; }
    MSL_INLINE constexpr size_t size() const { return N; }
};

} // namespace metal

#define MSL_VECTORS(T)                                                                             \
    typedef metal::vec<T, 2> T##2;                                                                 \
    typedef metal::vec<T, 3> T##3;                                                                 \
    typedef metal::vec<T, 4> T##4;                                                                 \
    typedef metal::vec<T, 2, true> packed_##T##2;                                                  \
    typedef metal::vec<T, 3, true> packed_##T##3;                                                  \
    typedef metal::vec<T, 4, true> packed_##T##4;
MSL_VECTORS(bool)
MSL_VECTORS(char)
MSL_VECTORS(uchar)
MSL_VECTORS(short)
MSL_VECTORS(ushort)
MSL_VECTORS(int)
MSL_VECTORS(uint)
MSL_VECTORS(long)
MSL_VECTORS(ulong)
MSL_VECTORS(half)
MSL_VECTORS(bfloat)
MSL_VECTORS(float)

} // namespace msl
