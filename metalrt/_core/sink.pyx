"""Where dispatches go: a device's queue, or the graph that this thread is capturing."""

from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject


cdef extern from "pythread.h":
    ctypedef struct Py_tss_t
    Py_tss_t *PyThread_tss_alloc()
    int PyThread_tss_create(Py_tss_t *)
    void *PyThread_tss_get(Py_tss_t *)
    int PyThread_tss_set(Py_tss_t *, void *)

cdef Py_tss_t *_capturing = PyThread_tss_alloc()
if not _capturing or PyThread_tss_create(_capturing):
    raise MemoryError


cdef Sink capture():
    """This thread's recording, or None."""
    cdef void *sink = PyThread_tss_get(_capturing)
    return <Sink>sink if sink else None


cdef int set_capture(Sink sink) except -1:
    cdef void *previous = PyThread_tss_get(_capturing)
    if PyThread_tss_set(_capturing, NULL if sink is None else <void *>sink):
        raise MemoryError
    if sink is not None:
        Py_INCREF(sink)
    Py_XDECREF(<PyObject *>previous)
    return 0


def capturing():
    return capture() is not None


def outside_capture(function, *arguments):
    """Calls a function whose work is to be done now, even during a capture."""
    cdef Sink sink = capture()
    set_capture(None)
    try:
        return function(*arguments)
    finally:
        set_capture(sink)


cdef class Sink:
    """A call uses these methods in their order.

    No Python code may run from the first `hold` to `enqueue`, so that no other thread's call can
    come between them.
    """

    cdef int admit(self, Memory memory, bint written) except -1:
        """Hears of each use of memory that is `guarded`, and may refuse it."""
        raise NotImplementedError

    cdef Memory result(self, size_t size, bint private):
        """Memory for the call to fill."""
        raise NotImplementedError

    cdef int prepare(self) except -1:
        """Makes room for more work. It may wait."""
        return 0

    cdef Memory scratch(self, size_t size, size_t *offset):
        """Memory for this call alone. `offset` comes as 0, and may be moved on."""
        return self.result(size, True)

    cdef int hold(self, owner) except -1:
        """Keeps an object alive for as long as the next work may run."""
        return 0

    cdef int enqueue(self, Work work, tuple kernels) except -1:
        """`kernels` has the Pipeline of each dispatch; a recording also takes unbuilt Kernels."""
        raise NotImplementedError
