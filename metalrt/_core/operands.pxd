from metalrt._core.layout cimport View
from metalrt._core.program cimport MAX_SLOTS, Program
from metalrt._core.queue cimport Queue


cdef class Operands:
    cdef Queue queue  # None if the host launches plans itself
    cdef object host  # None for Buffers and NumPy arrays
    cdef list arrays  # the arguments, then the results
    cdef const View *views[MAX_SLOTS]  # NULL where absent
    cdef View space[MAX_SLOTS]
    cdef bint has_values

    cdef int start(self, list arrays) except -1
    cdef int read(self, int slot, str list_dtype) except -1
    cdef int _read_hosted(self, int slot, host) except -1
    cdef int upload_values(self) except -1
    cdef int allocate_results(self, Program program, int first) except -1
    cdef int launch(self, Program program, str name) except -1
