"""A bounded table of Programs, by key."""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from libc.string cimport memcmp

# A key has one set, whose places hold its newest Programs, newest first.
cdef enum:
    _SET_BITS = 9
    _WAYS = 8

CAPACITY = _WAYS << _SET_BITS

cdef uint64_t[256] _FACTORS  # the powers of an odd number
_FACTORS[0] = 0x9E3779B97F4A7C15ULL
for _power in range(1, 256):
    _FACTORS[_power] = _FACTORS[_power - 1] * _FACTORS[0]


cdef inline size_t _first_place(const uint64_t *key, size_t words) noexcept:
    cdef uint64_t digest = 0
    cdef size_t i
    for i in range(words):
        digest += key[i] * _FACTORS[i % 256]
    return ((digest ^ digest >> 32) * _FACTORS[0] >> (64 - _SET_BITS)) * _WAYS


@cython.boundscheck(False)
@cython.wraparound(False)
cdef class PlanCache:
    def __cinit__(self):
        self.programs = [None] * CAPACITY

    def __len__(self):
        return CAPACITY - self.programs.count(None)

    cdef Program find(self, const uint64_t *key, size_t words):
        cdef size_t place, first = _first_place(key, words), size = words * sizeof(uint64_t)
        cdef Program program
        for place in range(first, first + _WAYS):
            program = <Program>self.programs[place]
            if program is None:
                break
            if <size_t>PyBytes_GET_SIZE(program.key) == size:
                if memcmp(PyBytes_AS_STRING(program.key), key, size) == 0:
                    return program
        return None

    cdef int store(self, Program program) except -1:
        cdef size_t words = PyBytes_GET_SIZE(program.key) // sizeof(uint64_t)
        cdef size_t place = _first_place(<uint64_t *>PyBytes_AS_STRING(program.key), words)
        newer = program
        for place in range(place, place + _WAYS):
            self.programs[place], newer = newer, self.programs[place]
