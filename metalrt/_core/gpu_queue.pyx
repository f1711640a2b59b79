"""A GPU's queue: barriers, submission, waits, and the lifetime of what unfinished work uses.

The GIL guards all of this state, and is released only while waiting.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from metalrt._core cimport bridge
from metalrt._core.context cimport check
from metalrt._core.hazards cimport Range
from metalrt._core.pipeline cimport Pipeline
from metalrt._core.sink cimport PIECE_BYTES

import threading

from metalrt._errors import ExecutionError, MetalRTError, NoDeviceError

cdef size_t _PIECE_DISPATCHES = 64  # then they are submitted, so that the GPU works meanwhile
# Calls wait while this much is unfinished. The bridge, which would block with the GIL, allows more.
cdef uint64_t _FLIGHT_SUBMISSIONS = bridge.MRT_MAX_IN_FLIGHT // 2
# Well below what the pool keeps spare, or it would free this memory after every long pass.
cdef uint64_t _FLIGHT_BYTES = 256 << 20
cdef size_t _FIRST_ARENA = 64 << 10
cdef size_t _ENOUGH_ARENA = 16 << 20
cdef unsigned _SIGNAL_CHECK_MS = 20


cdef bint _uses(owners, Memory memory) except -1:
    for owner in owners:
        if type(owner) is Memory and (<Memory>owner).address < memory.address + memory.size:
            if memory.address < (<Memory>owner).address + (<Memory>owner).size:
                return True
    return False


@cython.final
@cython.no_gc_clear
cdef class GpuQueue(Queue):
    def __cinit__(self, context, device):
        self.hazards = Hazards()
        self.held = [[] for _ in range(RING)]
        self.replayed = [()] * RING
        self.failures = []

    def __del__(self):
        # The collector may empty `held` before it frees this object.
        if self.failures is not None:
            self.drain()

    @property
    def native(self):
        return <size_t>bridge.mrt_encoder_native(self.handle)

    def live_bytes(self):
        self._retire()
        return self.pool.live_bytes

    def flush(self):
        Queue.flush(self)
        self.prepare()
        if self.open_dispatches:
            self._submit()

    def synchronize(self):
        Queue.synchronize(self)
        self._wait_for_all()

    def run_alone(self, function):
        """It runs on a thread, so that Ctrl-C ends the wait. Later work still comes after it."""
        self.synchronize()
        if threading.current_thread() is not threading.main_thread():  # which alone gets signals
            return function()
        from concurrent.futures import ThreadPoolExecutor

        executor = ThreadPoolExecutor(1)
        self.alone = future = executor.submit(function)
        executor.shutdown(wait=False)
        return future.result()

    def drain(self):
        """Finishes all work, for a device that is going away and has nobody to tell of failures."""
        try:
            self._wait_for_all()
        except MetalRTError:
            pass

    def disown(self):
        """For a forked child."""
        self.inherited, self.alone = True, None

    def launch_group(
        self, size_t stream, pipeline, unsigned threads, bytes params not None, uint64_t address
    ):
        """On a framework's stream, runs one threadgroup of a kernel that takes one pointer.

        It needs no plan, and so serves parameters that never repeat.
        """
        cdef bridge.mrt_argument[2] arguments
        arguments[0] = bridge.mrt_argument(NULL, 0, <const char *>params, len(params))
        arguments[1] = bridge.mrt_argument(NULL, address, NULL, 0)
        cdef bridge.mrt_dispatch dispatch
        dispatch.pipeline, dispatch.barrier = (<Pipeline?>pipeline).handle, True
        dispatch.arguments, dispatch.argument_count = arguments, 2
        dispatch.groups[:] = [1, 1, 1]
        dispatch.threads[:] = [threads, 1, 1]
        self.run_on_stream(Work(&dispatch, NULL, 1, 0, False), <void *>stream)

    cdef int prepare(self) except -1:
        if self.inherited:
            raise NoDeviceError("a GPU cannot be used after fork(); start the process with spawn")
        if self.alone is not None:
            self._wait(self.waited)
        cdef uint64_t flying, size
        cdef bint polled = False
        while True:
            flying = self.submitted - self.retired
            size = self.issued[self.submitted % RING] - self.issued[self.retired % RING]
            if flying < _FLIGHT_SUBMISSIONS and (flying <= 2 or size < _FLIGHT_BYTES):
                return 0
            if polled:
                self.waits += 1
                self._wait(self.retired + 1)
            self._retire()
            polled = True

    cdef bint make_room(self) except -1:
        cdef bint busy = self.retired < self.submitted or self.open_dispatches
        self.waits += busy
        self._wait_for_all()
        self.arena = None
        return Queue.make_room(self) or busy

    cdef Memory scratch(self, size_t size, size_t *offset):
        """The calls of a submission go round one arena, and hazards order those that meet."""
        cdef size_t capacity = 0 if self.arena is None else self.arena.size
        cdef size_t roomy = size + size // 8  # so that a slowly growing call seldom needs a new one
        if self.arena_used + size > capacity:
            if capacity < max(size, _ENOUGH_ARENA):
                capacity = min(max(4 * capacity, 4 * size, _FIRST_ARENA), _ENOUGH_ARENA)
                self.arena = self.allocate(max(roomy, capacity), True)
            self.arena_used = 0
        if roomy > _ENOUGH_ARENA:
            self.arena_needed = self.submitted + 1
        offset[0] = self.arena_used
        self.arena_used += size
        return self.arena

    cdef int hold(self, owner) except -1:
        cdef uint64_t ticket = self.submitted + 1
        if type(owner) is Memory:
            if (<Memory>owner).ticket == ticket:
                return 0
            (<Memory>owner).ticket = ticket
        (<list>self.held[ticket % RING]).append(owner)

    cdef int enqueue(self, Work work, tuple kernels) except -1:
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
                # `hazards` counts on barriers that were never encoded; a new submission needs none.
                self._submit()
        self.dispatches += work.count
        self.barriers += barriers
        self.open_dispatches += work.count
        self.open_result_bytes += work.result_bytes
        cdef uint64_t fresh = self.pool.issued_bytes - self.issued[self.submitted % RING]
        cdef bint heavy = max(fresh, self.open_result_bytes) >= PIECE_BYTES
        if heavy or self.open_dispatches >= _PIECE_DISPATCHES:
            self._submit()

    cdef int run_on_stream(self, Work work, void *stream) except -1:
        """Launches on a framework's stream, which takes care of order and lifetimes."""
        check(bridge.mrt_stream_dispatch(self.context.handle, stream, work.dispatches, work.count))
        self.dispatches += work.count

    cdef int note_import(self, Memory memory) except -1:
        """Its producer has put pending writes ahead of our work, so a read must wait for ours."""
        self.prepare()
        self._submit()
        memory.ticket = self.submitted

    cdef uint64_t replay(self, bridge.mrt_graph *graph, tuple owners, bint releases_gil) except? 0:
        cdef uint64_t ticket
        self.prepare()
        check(bridge.mrt_encoder_replay(self.handle, graph, &ticket))
        for owner in owners:
            if type(owner) is Memory:
                (<Memory>owner).ticket = ticket
        self.replayed[ticket % RING] = owners
        self._submitted(ticket)
        return ticket

    cdef int wait_for(self, Memory memory) except -1:
        cdef uint64_t ticket = self._last_use(memory) if self.pool.borrowed else memory.ticket
        self.waits += ticket > self.waited
        return self._wait(ticket)

    cdef int wait_for_ticket(self, uint64_t ticket) except -1:
        """The bridge reports a failure once, but a ticket that it spoilt must never seem good."""
        self.waits += ticket > self.waited
        self._wait(ticket)
        for spoilt, message in self.failures:
            if ticket in spoilt:
                raise ExecutionError(message)

    cdef uint64_t _last_use(self, Memory memory) except? 0:
        cdef uint64_t ticket = self.submitted + 1
        while ticket > max(self.retired, memory.ticket):
            place = ticket % RING
            if _uses(self.held[place], memory) or _uses(self.replayed[place], memory):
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
        self.open_dispatches = self.open_result_bytes = self.arena_used = 0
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
        if 0 < self.arena_needed <= self.retired:
            self.arena, self.arena_needed = None, 0

    cdef int _wait_for_all(self) except -1:
        return self._wait(self.submitted + (self.open_dispatches > 0))

    cdef int _wait(self, uint64_t ticket) except -1:
        cdef bridge.mrt_status status = bridge.MRT_TIMEOUT
        if self.alone is not None:
            self.alone.exception()
            self.alone = None
        if ticket > self.submitted:
            self._submit()
        while status == bridge.MRT_TIMEOUT:
            PyErr_CheckSignals()
            with nogil:
                status = bridge.mrt_encoder_wait(self.handle, ticket, _SIGNAL_CHECK_MS)
        try:
            return check(status)
        except ExecutionError as error:
            self.failures.append((range(self.waited + 1, self.submitted + 1), str(error)))
            raise
        finally:
            self.waited = max(self.waited, ticket)
            self._retire()
