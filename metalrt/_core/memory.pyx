"""Blocks of device memory, and the pool that recycles them.

Buffers, views, exports, graphs and unfinished work all hold a Memory, so when its last reference
goes, its block can be handed out again at once.
"""

cimport cython
from libc.stdlib cimport free, malloc

from metalrt._core cimport bridge
from metalrt._core.context cimport check

cdef size_t _SMALLEST = 256
cdef size_t _PAGE = 16 << 10
cdef size_t _MOST_SPARE = 1 << 30


cdef int _size_class(size_t *size) noexcept:
    """Rounds a size up, to one of four steps per power of two, and returns the step's number."""
    cdef size_t step = _SMALLEST // 4
    cdef int doublings = 0
    while size[0] > 8 * step:
        step *= 2
        doublings += 1
    cdef size_t steps = (max(size[0], _SMALLEST) + step - 1) // step
    size[0] = steps * step
    return 4 * doublings + <int>steps - 4


cdef Block *_create(Context context, size_t size, bint private) except NULL:
    cdef mrt_buffer *handle
    check(bridge.mrt_buffer_create(context.handle, size, <bridge.mrt_storage>private, &handle))
    cdef Block *block = <Block *>malloc(sizeof(Block))
    if not block:
        bridge.mrt_buffer_release(handle)
        raise MemoryError
    block.handle, block.size = handle, size
    return block


cdef void _destroy(Block *block) noexcept:
    bridge.mrt_buffer_release(block.handle)
    free(block)


@cython.no_gc
@cython.freelist(16)
cdef class Memory:
    def __dealloc__(self):
        if self.block:
            self.pool.take_back(self.block, self.private)
        elif self.handle:
            bridge.mrt_buffer_release(self.handle)
            self.pool.borrowed -= 1


cdef Memory _memory(Pool pool, mrt_buffer *handle, size_t size):
    cdef Memory memory = Memory.__new__(Memory)
    memory.pool = pool
    memory.handle = handle
    memory.contents = <char *>bridge.mrt_buffer_contents(handle)
    memory.address = bridge.mrt_buffer_address(handle)
    memory.size = size
    return memory


@cython.no_gc
cdef class Pool:
    def __cinit__(self, Context context not None):
        self.context = context
        self.spare_limit = min(context.info.memory_bytes // 8, _MOST_SPARE)

    def __dealloc__(self):
        self.trim()

    cdef Memory allocate(self, size_t size, bint private):
        """A new block has its own size, to a page, since weights would waste the rest for ever."""
        cdef size_t rounded = size, own_size = ((size or 1) + _PAGE - 1) // _PAGE * _PAGE
        cdef int index = _size_class(&rounded)
        cdef Block *block = self.spare[private][index]
        if not block:
            block = _create(self.context, min(rounded, own_size), private)
        else:
            self.spare[private][index] = block.next
            self.spare_bytes -= block.size
            if block.size < size:  # sizes of this class come and go, so make one that fits them all
                _destroy(block)
                block = _create(self.context, rounded, private)
        self.live_bytes += block.size
        self.issued_bytes += block.size
        cdef Memory memory = _memory(self, block.handle, size)
        memory.block = block
        memory.private = private
        return memory

    cdef Memory borrow(self, mrt_origin origin, void *pointer, size_t size, producer):
        cdef mrt_buffer *handle
        check(bridge.mrt_buffer_wrap(self.context.handle, origin, pointer, size, &handle))
        self.borrowed += 1
        cdef Memory memory = _memory(self, handle, size)
        memory.producer = producer
        memory.private = not memory.contents
        return memory

    cdef void take_back(self, Block *block, bint private) noexcept:
        cdef size_t size = block.size
        self.live_bytes -= size
        if size > self.spare_limit:
            _destroy(block)
            return
        if self.spare_bytes + size > self.spare_limit:
            self.trim()  # so that sizes of an earlier phase do not keep today's out
        cdef int index = _size_class(&size)
        block.next = self.spare[private][index]
        self.spare[private][index] = block
        self.spare_bytes += block.size

    cdef void trim(self) noexcept:
        cdef Block *block
        cdef int private, index
        for private in range(2):
            for index in range(SIZE_CLASSES):
                while self.spare[private][index]:
                    block = self.spare[private][index]
                    self.spare[private][index] = block.next
                    _destroy(block)
        self.spare_bytes = 0
