"""Where dispatches go: a device's queue, or the graph that this thread is capturing."""

import gc
import threading

cdef object _thread = threading.local()
cdef int _captures = 0  # on all threads, so that most calls need not look at their own
cdef Sink _paused = None  # by the garbage collector, which runs on one thread at a time


cdef Sink capture():
    """This thread's recording, or None."""
    return getattr(_thread, "recording", None) if _captures else None


cdef int set_capture(Sink sink) except -1:
    global _captures
    cdef Sink previous = capture()
    _thread.recording = sink
    _captures += (sink is not None) - (previous is not None)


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


def _around_collection(phase, info):
    """Suspends this thread's capture while the garbage collector runs.

    The collector calls finalisers in the middle of unrelated code. Their work must be done now, and
    not be recorded, and their waits must not be refused.
    """
    global _paused
    if phase == "start":
        _paused = capture()
        if _paused is not None:
            set_capture(None)
    elif _paused is not None:
        set_capture(_paused)
        _paused = None


gc.callbacks.append(_around_collection)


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

    cdef Memory scratch(self, size_t size, size_t *offset):
        """Memory for this call alone. `offset` comes as 0, and may be moved on."""
        return self.result(size, True)

    cdef int hold(self, owner) except -1:
        """Keeps an object alive for as long as the next work may run."""

    cdef int enqueue(self, Work work, tuple kernels) except -1:
        """`kernels` has the Pipeline of each dispatch; a recording also takes unbuilt Kernels."""
        raise NotImplementedError
