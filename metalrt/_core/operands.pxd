from metalrt._core.program cimport MAX_SLOTS, Program
from metalrt._core.queue cimport Queue
from metalrt._core.sink cimport Sink
from metalrt._core.view cimport View


# Where a call runs, which its first argument decides.
cdef enum Route:
    CPU  # any kind of array in host memory, through `queue`
    GPU  # Buffers, through `queue`
    STREAM  # a framework's arrays, through the bridge on the framework's stream
    HOST  # a framework's arrays, launched by the framework; there is no `queue`


cdef class Operands:
    cdef Route route
    cdef Queue queue
    cdef object host  # of the first argument, if it is a framework's
    cdef list arrays  # the arguments, then the results, then None up to MAX_SLOTS
    cdef int count
    cdef const View *views[MAX_SLOTS]  # NULL where absent
    cdef View space[MAX_SLOTS]
    cdef bint has_values  # numbers or lists
    cdef bint has_guarded  # Buffers that the sink must `admit`

    cdef int take(self, tuple arguments, tuple outs) except -1
    cdef int clear(self) except -1
    cdef int start(self) except -1
    cdef int read(self, int slot, str list_dtype) except -1
    cdef int launch(self, Program program, str name) except -1
    cdef int _read_hosted(self, int slot, host) except -1
    cdef int _admit(self, Program program, Sink sink) except -1
    cdef int _allocate_results(self, Program program, Sink sink) except -1
    cdef int _upload_values(self, Sink sink) except -1
    cdef int _dispatch(self, Program program, Sink sink) except -1
