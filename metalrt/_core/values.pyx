"""A Python number or list, frozen as an array for kernels to read."""

cimport cython
from libc.math cimport INFINITY, NAN

import numpy as np

cnp.import_array()


cdef class Values:
    """`low` and `high` are the least and greatest value: both NaN if any is."""

    def __cinit__(self, str name not None, data, str dtype not None):
        cdef bint integral = dtype != "float32"
        try:
            given = np.array(data)
        except ValueError:
            raise ValueError(f"{name} must be a list with rows of equal length") from None
        if given.size and given.dtype.kind not in ("biu" if integral else "biuf"):
            wanted = f"integers that fit {dtype}" if integral else "numbers"
            raise TypeError(f"{name} must hold {wanted}, got {data!r:.60}")

        cdef cnp.ndarray exact = given.astype(np.float64, order="C")
        cdef const double *numbers = <double *>cnp.PyArray_DATA(exact)
        cdef Py_ssize_t i
        self.low, self.high = INFINITY, -INFINITY
        for i in range(cnp.PyArray_SIZE(exact)):
            if numbers[i] != numbers[i]:
                self.low = self.high = NAN
                break
            self.low, self.high = min(self.low, numbers[i]), max(self.high, numbers[i])
        cdef double limit = 2.0**31 if dtype == "int32" else 2.0**63
        if integral and (self.low < -limit or self.high >= limit and given.dtype != dtype):
            raise ValueError(f"{name} must hold integers that fit {dtype}, got {data!r:.60}")
        if integral:
            self.array = given.astype(dtype, order="C")
        elif self.low < -3.4e38 or self.high > 3.4e38:
            with np.errstate(over="ignore"):
                self.array = exact.astype(dtype)
        else:
            self.array = exact.astype(dtype)
        cnp.PyArray_CLEARFLAGS(self.array, cnp.NPY_ARRAY_WRITEABLE)


@cython.boundscheck(False)
@cython.wraparound(False)
cpdef int check_bounds(str op, tuple bounds, list arrays) except -1:
    """Holds the Values among a call's arrays to its plan's bounds."""
    cdef Values values
    cdef double low, high
    for bound in bounds:
        array = arrays[<Py_ssize_t>(<tuple>bound)[0]]  # by position, which is sooner than by name
        if type(array) is Values:
            values, low, high = <Values>array, (<tuple>bound)[1], (<tuple>bound)[2]
            if not (values.low >= low and values.high <= high):
                got = values.high if values.low >= low else values.low
                raise ValueError(f"{op}: {bound.rule}, got {got:.10g}")
