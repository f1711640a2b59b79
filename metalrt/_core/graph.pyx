"""Capture and replay."""

cimport cython
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from metalrt._core cimport bridge
from metalrt._core.bridge cimport MRT_MAX_ARGUMENTS, mrt_argument, mrt_dispatch, mrt_graph
from metalrt._core.context cimport Context, check
from metalrt._core.hazards cimport Hazards, Range
from metalrt._core.memory cimport Memory
from metalrt._core.pipeline cimport Pipeline
from metalrt._core.queue cimport Queue
from metalrt._core.sink cimport Sink, Work, capture, set_capture

from metalrt._errors import CaptureError


@cython.no_gc
cdef class _Node:
    """A copy of one dispatch."""

    cdef Pipeline pipeline
    cdef mrt_dispatch dispatch
    cdef mrt_argument arguments[MRT_MAX_ARGUMENTS]
    cdef list constants


cdef _Node _copy_dispatch(const mrt_dispatch *dispatch, Pipeline pipeline):
    cdef _Node node = _Node()
    cdef mrt_argument *argument
    cdef size_t i
    node.pipeline = pipeline
    node.constants = []
    node.dispatch = dispatch[0]
    node.dispatch.arguments = node.arguments
    memcpy(node.arguments, dispatch.arguments, dispatch.argument_count * sizeof(mrt_argument))
    for i in range(dispatch.argument_count):
        argument = &node.arguments[i]
        if argument.bytes:
            constant = (<const char *>argument.bytes)[:argument.size]
            node.constants.append(constant)
            argument.bytes = <const char *>constant
    return node


@cython.no_gc
cdef class _Executable:
    """The bridge's graph for a list of stages, with a barrier before each."""

    cdef Context context
    cdef mrt_graph *handle

    def __cinit__(self, Context context not None, list stages not None):
        cdef size_t count = 0
        cdef size_t total = sum([len(stage) for stage in stages])
        cdef mrt_dispatch *dispatches = <mrt_dispatch *>malloc((total + 1) * sizeof(mrt_dispatch))
        cdef _Node node
        if not dispatches:
            raise MemoryError
        self.context = context
        try:
            for stage in stages:
                for node in stage:
                    dispatches[count] = node.dispatch
                    dispatches[count].barrier = node is stage[0]
                    count += 1
            check(bridge.mrt_graph_create(context.handle, dispatches, count, &self.handle))
        finally:
            free(dispatches)

    def __dealloc__(self):
        bridge.mrt_graph_release(self.handle)

    cdef double time(self) except -1:
        cdef bridge.mrt_status status
        cdef double seconds = 0
        with nogil:
            status = bridge.mrt_graph_time(self.handle, &seconds)
        check(status)
        return seconds


cdef class _Recording(Sink):
    """Puts each dispatch in the first stage after every one that it conflicts with."""

    cdef Queue queue
    cdef list stages
    cdef list hazards  # of each stage
    cdef dict owners  # by identity
    cdef Py_ssize_t fence  # the stages before it take no more dispatches
    cdef bint slow

    def __cinit__(self, Queue queue not None):
        self.queue = queue
        self.pool = queue.pool
        self.stages = []
        self.hazards = []
        self.owners = {}

    cdef Memory allocate(self, size_t size, bint private):
        return self.queue.allocate(size, private)

    cdef int hold(self, owner) except -1:
        self.owners[id(owner)] = owner
        return 0

    cdef int enqueue(self, Work work, tuple pipelines) except -1:
        cdef const Range *ranges = work.ranges
        cdef size_t i, count
        cdef Py_ssize_t stage
        for i in range(work.count):
            count = work.dispatches[i].argument_count
            stage = len(self.stages)
            while stage > self.fence:
                if (<Hazards>self.hazards[stage - 1]).conflict(ranges, count):
                    break
                stage -= 1
            if stage == len(self.stages):
                self.stages.append([])
                self.hazards.append(Hazards())
            self.stages[stage].append(_copy_dispatch(&work.dispatches[i], pipelines[i]))
            (<Hazards>self.hazards[stage]).add(ranges, count)
            self.hold(pipelines[i])
            ranges += count
        self.slow |= work.slow
        return 0


cdef class Graph:
    """Recorded work, from `with dev.capture() as graph:`. It owns the memory that it uses."""

    cdef Queue queue
    cdef _Recording recording
    cdef _Executable executable
    cdef list stages
    cdef tuple owners
    cdef size_t dispatch_count
    cdef bint slow
    cdef bint entered
    cdef object __weakref__

    def __cinit__(self, Queue queue not None):
        self.queue = queue

    def __enter__(self):
        if capture() is not None:
            raise CaptureError("this thread is capturing already, and captures do not nest")
        if self.entered:
            raise CaptureError("a graph is captured once; call capture() for a new one")
        self.entered = True
        self.recording = _Recording(self.queue)
        set_capture(self.recording)
        return self

    def __exit__(self, kind, error, traceback):
        cdef _Recording recording = self.recording
        if recording is None or capture() is not recording:
            raise CaptureError("a capture must end on the thread that began it")
        set_capture(None)
        self.recording = None
        if kind is not None:
            return
        cdef _Executable executable = _Executable(self.queue.context, recording.stages)
        self.stages = recording.stages
        self.dispatch_count = sum([len(stage) for stage in self.stages])
        self.owners = (executable, *recording.owners.values())
        self.slow = recording.slow or self.dispatch_count > 256
        self.executable = executable

    cdef int _check_ready(self, str action) except -1:
        self.queue.refuse_in_capture(action)
        if self.executable is None:
            raise CaptureError(f"{action} needs a capture that has finished without an exception")
        return 0

    def replay(self):
        """Queues the recorded work on what its buffers hold now, and submits it."""
        self._check_ready("replay()")
        self.queue.replay(self.executable.handle, self.owners, self.slow)
        self.queue.dispatches += self.dispatch_count
        self.queue.barriers += max(len(self.stages) - 1, 0)

    def profile(self):
        """Runs the work once, a kernel at a time, and lists each kernel's name and seconds."""
        cdef _Node node
        self._check_ready("profile()")
        self.queue.synchronize()
        self.queue.dispatches += self.dispatch_count
        return [
            (node.pipeline.name, _Executable(self.queue.context, [[node]]).time())
            for stage in self.stages
            for node in stage
        ]

    def _fence(self):
        """During capture: keeps later work from starting before what has been recorded."""
        if self.recording is not None:
            self.recording.fence = len(self.recording.stages)

    def _device_seconds(self):
        """Runs the work once, as a replay does, and returns its device time."""
        self._check_ready("timing")
        self.queue.synchronize()
        return self.executable.time()

    def _stage_names(self):
        cdef _Node node
        return [[node.pipeline.name for node in stage] for stage in self.stages or ()]

    def __repr__(self):
        where = f"metalrt.Graph on {self.queue.context.kind}"
        if self.executable is None:
            return f"<{where}, not captured>"
        return f"<{where}: {self.dispatch_count} dispatches in {len(self.stages)} stages>"

    def __str__(self):
        lines = [f"  stage {i}: {', '.join(names)}" for i, names in enumerate(self._stage_names())]
        return "\n".join([repr(self), *lines])
