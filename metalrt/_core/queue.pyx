"""What the queues of all devices share, and the CPU's, which finishes each call at once."""

cimport cython

from metalrt._core cimport bridge
from metalrt._core.bridge cimport mrt_status
from metalrt._core.context cimport check
from metalrt._core.memory cimport Pool
from metalrt._core.sink cimport Work, capture

from metalrt._errors import AllocationError, CaptureError


@cython.no_gc_clear
cdef class Queue(Sink):
    def __cinit__(self, Context context not None, device):
        self.context = context
        self.device = device
        self.pool = Pool(context)
        self.plans = PlanCache()
        check(bridge.mrt_encoder_create(context.handle, &self.handle))

    def __dealloc__(self):
        bridge.mrt_encoder_release(self.handle)

    def live_bytes(self):
        return self.pool.live_bytes + bridge.mrt_device_workspace(self.context.handle)

    def free_bytes(self):
        # The system does not count pages of ours that nothing has touched yet.
        unspent = max(self.context.info.memory_bytes - self.live_bytes(), 0)
        available = bridge.mrt_device_available(self.context.handle) + self.pool.spare_bytes
        return min(unspent, available)

    def flush(self):
        self.refuse_in_capture("flush()")

    def synchronize(self):
        self.refuse_in_capture("synchronize()")
        self.waits += 1

    def run_alone(self, function):
        """Calls a function that uses the device behind this queue's back."""
        self.synchronize()
        return function()

    cdef Sink sink(self, str name):
        """Where this thread's work for this device goes."""
        cdef Sink recording = capture()
        if recording is None:
            return self
        if recording.pool is not self.pool:
            raise CaptureError(
                f"{name}: its arrays are on {self.context.kind}, "
                "but this thread is capturing a graph of another device"
            )
        return recording

    cdef int refuse_in_capture(self, str action) except -1:
        cdef Sink recording = capture()
        if recording is not None and recording.pool is self.pool:
            raise CaptureError(
                f"{action} is not possible during capture, which runs nothing; "
                "move it after the `with` block"
            )

    cdef int admit(self, Memory memory, bint written) except -1:
        if memory.unwritten and not written:
            raise CaptureError(
                "this Buffer is the result of a captured op, and holds nothing until its graph "
                "has been replayed"
            )
        memory.unwritten, memory.when_idle = False, None
        if memory.watch is not None:
            memory.watch.check(written)

    cdef Memory result(self, size_t size, bint private):
        return self.allocate(size, private)

    cdef Memory allocate(self, size_t size, bint private):
        if self.inherited:
            self.prepare()
        try:
            return self.pool.allocate(size, private)
        except AllocationError:
            if size > self.context.info.max_buffer_bytes or not self.make_room():
                raise
        return self.pool.allocate(size, private)

    cdef bint make_room(self) except -1:
        """Frees all the memory that is only kept for speed, and says whether there was any."""
        cdef bint had_spare = self.pool.spare_bytes > 0
        self.pool.trim()
        return had_spare

    cdef uint64_t replay(self, mrt_graph *graph, tuple owners, bint releases_gil) except? 0:
        """Returns the ticket."""
        raise NotImplementedError

    cdef int wait_for(self, Memory memory) except -1:
        """Waits for the queued work that touches a block's bytes, through any handle."""

    cdef int wait_for_ticket(self, uint64_t ticket) except -1:
        return 0


@cython.final
@cython.no_gc_clear
cdef class CpuQueue(Queue):
    """Calls from several threads run at once here."""

    cdef int enqueue(self, Work work, tuple kernels) except -1:
        cdef bridge.mrt_dispatch *dispatch = work.dispatches
        cdef mrt_status status
        while dispatch < work.dispatches + work.count:
            if work.releases_gil:
                with nogil:
                    status = bridge.mrt_encoder_dispatch(self.handle, dispatch, 1)
            else:
                status = bridge.mrt_encoder_dispatch(self.handle, dispatch, 1)
            # A kernel asks for its workspace before it writes, so it can be run again.
            if status != bridge.MRT_ERROR_ALLOCATION or not self.make_room():
                check(status)
                dispatch += 1
        self.dispatches += work.count

    cdef uint64_t replay(self, mrt_graph *graph, tuple owners, bint releases_gil) except? 0:
        cdef mrt_status status
        cdef uint64_t ticket
        if releases_gil:
            with nogil:
                status = bridge.mrt_encoder_replay(self.handle, graph, &ticket)
        else:
            status = bridge.mrt_encoder_replay(self.handle, graph, &ticket)
        check(status)
        return ticket
