# cython: embedsignature=True, embedsignature.format=clinic
"""Capture and replay."""

cimport cython
from libc.stdint cimport uint64_t

from metalrt._core cimport bridge
from metalrt._core.bridge cimport mrt_dispatch, mrt_graph
from metalrt._core.context cimport Context, check
from metalrt._core.memory cimport Memory
from metalrt._core.pipeline cimport Pipeline
from metalrt._core.queue cimport Queue
from metalrt._core.recording cimport Node, Recording
from metalrt._core.sink cimport PIECE_BYTES, capture, set_capture

from metalrt._errors import CaptureError

cdef unsigned _END_OF_PIECE = 2  # as a dispatch's `barrier`


@cython.no_gc
cdef class _Executable:
    """The bridge's graph for a list of stages, with a barrier before each."""

    cdef Context context
    cdef list stages  # which hold the pipelines
    cdef mrt_graph *handle

    def __cinit__(self, Context context not None, list stages not None):
        cdef size_t count = 0, piece = 0
        cdef bytearray space = bytearray(sum(map(len, stages)) * sizeof(mrt_dispatch))
        cdef mrt_dispatch *dispatches = <mrt_dispatch *><char *>space
        cdef Node node
        self.context, self.stages = context, stages
        for stage in stages:
            for node in stage:
                dispatches[count] = node.dispatch
                dispatches[count].pipeline = (<Pipeline?>node.kernel).handle
                dispatches[count].barrier = node is stage[0]
                if piece >= PIECE_BYTES:
                    dispatches[count].barrier, piece = _END_OF_PIECE, 0
                piece += node.result_bytes
                count += 1
        check(bridge.mrt_graph_create(context.handle, dispatches, count, &self.handle))

    def __dealloc__(self):
        bridge.mrt_graph_release(self.handle)

    cdef double time(self) except -1:
        cdef bridge.mrt_status status
        cdef double seconds = 0
        with nogil:
            status = bridge.mrt_graph_time(self.handle, &seconds)
        check(status)
        return seconds


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Ticket:
    """One replay, from `Graph.replay`."""

    cdef Queue queue
    cdef uint64_t number

    def __init__(self):
        raise TypeError("a Ticket comes from Graph.replay")

    def wait(self):
        """Waits for this replay, and not for later work. Raises ExecutionError after a failure."""
        (<Queue?>self.queue).refuse_in_capture("wait()")
        self.queue.wait_for_ticket(self.number)


@cython.final
cdef class Graph:
    """Recorded work, from `with dev.capture() as graph:`. It owns the memory that it uses."""

    cdef Queue queue
    cdef Recording recording
    cdef _Executable executable
    cdef list stages
    cdef tuple owners
    cdef list watches
    cdef size_t dispatch_count
    cdef bint releases_gil, entered, has_run
    cdef object __weakref__

    def __cinit__(self, Queue queue not None):
        self.queue = queue
        self.stages = []

    def __enter__(self):
        if capture() is not None:
            raise CaptureError("this thread is capturing already, and captures do not nest")
        if self.entered:
            raise CaptureError("a graph is captured once; call capture() for a new one")
        self.entered = True
        self.recording = Recording(self.queue)
        set_capture(self.recording)
        return self

    def __exit__(self, kind, error, traceback):
        cdef Recording recording = self.recording
        cdef Node node
        if recording is None or capture() is not recording:
            raise CaptureError("a capture must end on the thread that began it")
        set_capture(None)
        self.recording = None
        recording.close()
        if kind is not None:
            return
        nodes = [node for stage in recording.stages for node in stage]
        unbuilt = [node for node in nodes if type(node.kernel) is not Pipeline]
        built = self.queue.device._registry.pipelines([node.kernel for node in unbuilt])
        for node, pipeline in zip(unbuilt, built):
            node.kernel = pipeline
        cdef _Executable executable = _Executable(self.queue.context, recording.stages)
        self.stages, self.dispatch_count = recording.stages, len(nodes)
        self.owners = (executable, *recording.owners.values())
        self.watches = list(recording.watches.items())
        self.releases_gil = recording.releases_gil or self.dispatch_count > 256
        self.executable = executable

    cdef int _before_running(self, str action) except -1:
        self.queue.refuse_in_capture(action)
        if self.executable is None:
            raise CaptureError(f"{action} needs a capture that has finished without an exception")
        for watch, written in self.watches:
            watch.check(written)

    cdef int _after_running(self) except -1:
        self.queue.dispatches += self.dispatch_count
        if not self.has_run:
            self.has_run = True
            for owner in self.owners:
                if type(owner) is Memory:
                    (<Memory>owner).unwritten = False

    cdef object _run_alone(self, str action, function):
        self._before_running(action)
        result = self.queue.run_alone(function)
        self._after_running()
        return result

    def replay(self):
        """Queues the recorded work on what its buffers hold now, and returns a ticket for it."""
        self._before_running("replay()")
        cdef Ticket ticket = Ticket.__new__(Ticket)
        ticket.queue = self.queue
        ticket.number = self.queue.replay(self.executable.handle, self.owners, self.releases_gil)
        self.queue.replays += 1
        self.queue.barriers += max(len(self.stages) - 1, 0)
        self._after_running()
        return ticket

    def profile(self):
        """Runs the work once, a kernel at a time, and lists each kernel's name and seconds."""
        return self._run_alone("profile()", lambda: [
            ((<Node>node).kernel.name, _Executable(self.queue.context, [[node]]).time())
            for stage in self.stages
            for node in stage
        ])

    def _fence(self):
        """During capture: keeps later work from starting before what has been recorded."""
        if self.recording is not None:
            self.recording.fence = len(self.recording.stages)

    def _device_seconds(self):
        """Runs the work once, as a replay does, and returns its device time."""
        return self._run_alone("timing", lambda: self.executable.time())

    def _stage_names(self):
        return [[(<Node>node).kernel.name for node in stage] for stage in self.stages]

    def __repr__(self):
        where = f"metalrt.Graph on {self.queue.context.kind}"
        if self.executable is None:
            return f"<{where}, not captured>"
        return f"<{where}: {self.dispatch_count} dispatches in {len(self.stages)} stages>"

    def __str__(self):
        lines = [f"  stage {i}: {', '.join(names)}" for i, names in enumerate(self._stage_names())]
        return "\n".join([repr(self), *lines])
