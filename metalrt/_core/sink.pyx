"""Where dispatches go: a device's queue, or the graph that this thread is capturing."""

from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject


cdef extern from "pythread.h":
    ctypedef struct Py_tss_t
    Py_tss_t *PyThread_tss_alloc()
    int PyThread_tss_create(Py_tss_t *)
    void *PyThread_tss_get(Py_tss_t *)
    int PyThread_tss_set(Py_tss_t *, void *)

cdef size_t _FIRST_ARENA = 64 << 10
cdef size_t _ENOUGH_ARENA = 16 << 20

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


def outside_capture(function, *arguments):
    """Calls a function whose work is to be done now, even during a capture."""
    cdef Sink sink = capture()
    set_capture(None)
    try:
        return function(*arguments)
    finally:
        set_capture(sink)


cdef class Sink:
    """A call uses `prepare`, then allocates, then `hold`s and `enqueue`s.

    No Python code may run from the first `hold` to `enqueue`, so that no other thread's call can
    come between them.
    """

    cdef int prepare(self) except -1:
        """Makes room for more work. It may wait."""
        return 0

    cdef Memory allocate(self, size_t size, bint private):
        raise NotImplementedError

    cdef Memory scratch(self, size_t size, size_t *offset):
        """Memory for one call. Calls go round one arena, and hazards order those that meet."""
        cdef size_t capacity = 0 if self.arena is None else self.arena.size
        cdef Memory grown
        if self.arena_used + size > capacity:
            if capacity < max(size, _ENOUGH_ARENA):
                capacity = min(max(4 * capacity, 4 * size, _FIRST_ARENA), _ENOUGH_ARENA)
                # Steps of an eighth, so that a slowly growing call seldom needs a new arena.
                grown = self.allocate(max(size + size // 8, capacity), True)
                self.arena_used = size
                self.arena = grown
                offset[0] = 0
                return grown
            self.arena_used = 0
        offset[0] = self.arena_used
        self.arena_used += size
        return self.arena

    cdef int hold(self, owner) except -1:
        """Keeps an object alive for as long as the next work may run."""
        raise NotImplementedError

    cdef int enqueue(self, Work work, tuple pipelines) except -1:
        raise NotImplementedError
