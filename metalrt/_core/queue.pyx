"""A device's eager queue: barriers, submission, waits, and the lifetime of what batches use.

The GIL guards all of this state. It is released only while waiting and while the CPU computes.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from metalrt._core cimport bridge
from metalrt._core.context cimport check
from metalrt._core.hazards cimport Range
from metalrt._core.memory cimport Pool
from metalrt._core.sink cimport capture

from metalrt._errors import AllocationError, CaptureError, MetalRTError, NoDeviceError

# A batch is submitted at either of these sizes, so that the GPU works while Python encodes.
cdef size_t _BATCH_DISPATCHES = 64
cdef uint64_t _BATCH_BYTES = 64 << 20
# Calls wait while this much is unfinished. The bridge, which would block with the GIL, allows more.
cdef uint64_t _FLIGHT_BATCHES = bridge.MRT_MAX_IN_FLIGHT // 2
cdef uint64_t _FLIGHT_BYTES = 1 << 30
cdef unsigned _SIGNAL_CHECK_MS = 20


cdef bint _uses(owners, Memory memory) except -1:
    cdef Memory other
    for owner in owners:
        if type(owner) is Memory:
            other = <Memory>owner
            if other.address < memory.address + memory.size:
                if memory.address < other.address + other.size:
                    return True
    return False


@cython.no_gc_clear
cdef class Queue(Sink):
    def __cinit__(self, Context context not None, device):
        self.context = context
        self.device = device
        self.pool = Pool(context)
        self.plans = PlanCache()
        self.on_cpu = context.info.kind == bridge.MRT_CPU
        self.hazards = Hazards()
        self.held = [[] for _ in range(RING)]
        self.replayed = [()] * RING
        check(bridge.mrt_encoder_create(context.handle, &self.handle))

    def __del__(self):
        # The collector may empty `held` before it frees this object.
        if self.handle:
            self.drain()

    def __dealloc__(self):
        bridge.mrt_encoder_release(self.handle)

    @property
    def live_bytes(self):
        self._retire()
        return self.pool.live_bytes + self.context.workspace_bytes()

    @property
    def native(self):
        return <size_t>bridge.mrt_encoder_native(self.handle)

    def flush(self):
        self.refuse_in_capture("flush()")
        self.prepare()
        if self.open_dispatches:
            self._submit()

    def synchronize(self):
        self.refuse_in_capture("synchronize()")
        self.waits += 1
        self._wait(self.submitted + (self.open_dispatches > 0))

    def drain(self):
        """Finishes all work, for a device that is going away and has nobody to tell of failures."""
        try:
            self._wait(self.submitted + (self.open_dispatches > 0))
        except MetalRTError:
            pass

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
        return 0

    cdef int prepare(self) except -1:
        if self.on_cpu:
            return 0
        if self.inherited:
            raise NoDeviceError("a GPU cannot be used after fork(); start the process with spawn")
        cdef uint64_t flying, size
        cdef bint polled = False
        while True:
            flying = self.submitted - self.retired
            size = self.issued[self.submitted % RING] - self.issued[self.retired % RING]
            if flying < _FLIGHT_BATCHES and (flying <= 2 or size < _FLIGHT_BYTES):
                return 0
            if polled:
                self.waits += 1
                self._wait(self.retired + 1)
            self._retire()
            polled = True

    cdef Memory allocate(self, size_t size, bint private):
        if self.inherited:
            self.prepare()
        try:
            return self.pool.allocate(size, private)
        except AllocationError:
            idle = self.retired == self.submitted and not self.open_dispatches
            if size > self.context.info.max_buffer_bytes or (idle and not self.pool.spare_bytes):
                raise
        # Unfinished batches and the pool hold memory that can be had back.
        self.waits += not idle
        self._wait(self.submitted + (self.open_dispatches > 0))
        self.pool.trim()
        return self.pool.allocate(size, private)

    cdef Memory scratch(self, size_t size, size_t *offset):
        if not self.on_cpu:
            return Sink.scratch(self, size, offset)
        # Calls from several threads run at once here, so they cannot share an arena.
        offset[0] = 0
        return self.allocate(size, False)

    cdef int hold(self, owner) except -1:
        cdef uint64_t ticket = self.submitted + 1
        if self.on_cpu:
            return 0
        if type(owner) is Memory:
            if (<Memory>owner).ticket == ticket:
                return 0
            (<Memory>owner).ticket = ticket
        (<list>self.held[ticket % RING]).append(owner)
        return 0

    cdef int enqueue(self, Work work, tuple pipelines) except -1:
        if self.on_cpu:
            return self.run_on_stream(work, NULL)
        cdef const Range *ranges = work.ranges
        cdef bridge.mrt_dispatch *dispatch
        cdef size_t i, barriers = 0
        cdef bridge.mrt_status status
        for i in range(work.count):
            dispatch = &work.dispatches[i]
            dispatch.barrier = self.hazards.conflict(ranges, dispatch.argument_count)
            if dispatch.barrier:
                barriers += 1
                self.hazards.clear()
            self.hazards.add(ranges, dispatch.argument_count)
            ranges += dispatch.argument_count
        status = bridge.mrt_encoder_dispatch(self.handle, work.dispatches, work.count)
        if status != bridge.MRT_OK:
            try:
                check(status)
            finally:
                # `hazards` counts on barriers that were never encoded; a new batch needs none.
                self._submit()
        self.dispatches += work.count
        self.barriers += barriers
        self.open_dispatches += work.count
        cdef uint64_t fresh = self.pool.issued_bytes - self.issued[self.submitted % RING]
        if self.open_dispatches >= _BATCH_DISPATCHES or fresh >= _BATCH_BYTES:
            self._submit()
        return 0

    cdef int run_on_stream(self, Work work, void *stream) except -1:
        cdef bridge.mrt_device *device = self.context.handle
        cdef bridge.mrt_status status
        if work.slow and self.on_cpu:
            with nogil:
                status = bridge.mrt_stream_dispatch(device, stream, work.dispatches, work.count)
        else:
            status = bridge.mrt_stream_dispatch(device, stream, work.dispatches, work.count)
        check(status)
        self.dispatches += work.count
        return 0

    cdef int replay(self, mrt_graph *graph, tuple owners, bint slow) except -1:
        cdef bridge.mrt_status status
        cdef uint64_t ticket
        self.prepare()
        if slow and self.on_cpu:
            with nogil:
                status = bridge.mrt_encoder_replay(self.handle, graph, &ticket)
        else:
            status = bridge.mrt_encoder_replay(self.handle, graph, &ticket)
        check(status)
        if self.on_cpu:
            return 0
        for owner in owners:
            if type(owner) is Memory:
                (<Memory>owner).ticket = ticket
        self.replayed[ticket % RING] = owners
        return self._submitted(ticket)

    cdef int wait_for(self, Memory memory) except -1:
        """Waits for the queued work that touches a block's bytes, through any handle."""
        if self.on_cpu:
            return 0
        cdef uint64_t ticket = self._last_use(memory) if self.pool.borrowed else memory.ticket
        self.waits += ticket > self.waited
        return self._wait(ticket)

    cdef uint64_t _last_use(self, Memory memory) except? 0:
        cdef uint64_t ticket = self.submitted + 1
        while ticket > max(self.retired, memory.ticket):
            if _uses(self.held[ticket % RING], memory):
                return ticket
            if _uses(self.replayed[ticket % RING], memory):
                return ticket
            ticket -= 1
        return memory.ticket

    cdef int _submit(self) except -1:
        cdef uint64_t ticket
        check(bridge.mrt_encoder_submit(self.handle, &ticket))
        return self._submitted(ticket)

    cdef int _submitted(self, uint64_t ticket) except -1:
        self.submitted = ticket
        self.issued[ticket % RING] = self.pool.issued_bytes
        self.open_dispatches = 0
        self.hazards.clear()
        return self._retire()

    cdef int _retire(self) except -1:
        cdef uint64_t completed = min(bridge.mrt_encoder_completed(self.handle), self.submitted)
        cdef list held
        while self.retired < completed:
            self.retired += 1
            # Letting go can run any code, even this, so a slot is emptied before that happens.
            owners = self.replayed[self.retired % RING]
            self.replayed[self.retired % RING] = ()
            held = self.held[self.retired % RING]
            del held[:]
            del owners
        return 0

    cdef int _wait(self, uint64_t ticket) except -1:
        cdef bridge.mrt_status status = bridge.MRT_TIMEOUT
        if ticket > self.submitted:
            self._submit()
        while status == bridge.MRT_TIMEOUT:
            PyErr_CheckSignals()
            with nogil:
                status = bridge.mrt_encoder_wait(self.handle, ticket, _SIGNAL_CHECK_MS)
        self.waited = max(self.waited, ticket)
        try:
            return check(status)
        finally:
            self._retire()
