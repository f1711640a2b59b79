// 8 x 8 matrices spread over a SIMD group. Products are summed in float.
#pragma once

#include "metal_simd.h"

namespace metal {

template <typename T, int Columns, int Rows = Columns>
struct simdgroup_matrix {
    static_assert(Columns == 8 && Rows == 8, "a simdgroup_matrix is 8 x 8");
    static_assert(is_floating_point_v<T>, "a simdgroup_matrix holds half, bfloat or float");
    vec<T, 2> _elements;

    simdgroup_matrix() = default;
    METAL_FUNC explicit simdgroup_matrix(T diagonal) {
        _elements = {_place(0) % 9 ? T(0) : diagonal, _place(1) % 9 ? T(0) : diagonal};
    }
    METAL_FUNC vec<T, 2> &thread_elements() { return _elements; }
    METAL_FUNC const vec<T, 2> &thread_elements() const { return _elements; }

    static METAL_FUNC uint _place(int i) { return simulator::fragment_place(simulator::lane(), i); }
    static METAL_FUNC ulong _offset(int i, ulong stride, ulong2 origin, bool transpose) {
        const uint row = _place(i) / 8, column = _place(i) % 8;
        return (origin.y + (transpose ? column : row)) * stride + origin.x +
               (transpose ? row : column);
    }
    METAL_FUNC simulator::Fragment _fragment() const {
        return simulator::Fragment{float(_elements.x), float(_elements.y)};
    }
};

typedef simdgroup_matrix<float, 8, 8> simdgroup_float8x8;
typedef simdgroup_matrix<half, 8, 8> simdgroup_half8x8;
#if SIMULATE_BFLOAT
typedef simdgroup_matrix<bfloat, 8, 8> simdgroup_bfloat8x8;
#endif

template <typename T, int Columns, int Rows = Columns>
METAL_FUNC simdgroup_matrix<T, Columns, Rows> make_filled_simdgroup_matrix(T value) {
    simdgroup_matrix<T, Columns, Rows> matrix;
    matrix._elements = value;
    return matrix;
}

#define _LOAD_AND_STORE(space)                                                                     \
    template <typename T>                                                                          \
    METAL_FUNC void simdgroup_load(simdgroup_matrix<T, 8, 8> &matrix, const space T *source,       \
                                   ulong stride = 8, ulong2 origin = 0, bool transpose = false) {  \
        matrix._elements = {source[matrix._offset(0, stride, origin, transpose)],                  \
                            source[matrix._offset(1, stride, origin, transpose)]};                 \
    }                                                                                              \
    template <typename T>                                                                          \
    METAL_FUNC void simdgroup_store(simdgroup_matrix<T, 8, 8> matrix, space T *target,             \
                                    ulong stride = 8, ulong2 origin = 0, bool transpose = false) { \
        target[matrix._offset(0, stride, origin, transpose)] = matrix._elements.x;                 \
        target[matrix._offset(1, stride, origin, transpose)] = matrix._elements.y;                 \
    }
#ifdef device
_LOAD_AND_STORE(device)
_LOAD_AND_STORE(threadgroup)
#else
_LOAD_AND_STORE()
#endif

template <typename D, typename A, typename B, typename C>
METAL_FUNC void
simdgroup_multiply_accumulate(simdgroup_matrix<D, 8, 8> &d, simdgroup_matrix<A, 8, 8> a,
                              simdgroup_matrix<B, 8, 8> b, simdgroup_matrix<C, 8, 8> c, _LINE) {
    const simulator::Fragment sum =
        simulator::multiply_accumulate(a._fragment(), b._fragment(), c._fragment(), line);
    d._elements = {D(sum[0]), D(sum[1])};
}

template <typename D, typename A, typename B>
METAL_FUNC void simdgroup_multiply(simdgroup_matrix<D, 8, 8> &d, simdgroup_matrix<A, 8, 8> a,
                                   simdgroup_matrix<B, 8, 8> b, _LINE) {
    simdgroup_multiply_accumulate(d, a, b, make_filled_simdgroup_matrix<float, 8>(0), line);
}

} // namespace metal
