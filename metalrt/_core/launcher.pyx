"""Calls an op: looks its plan up by the call's signature, makes the per-call checks, launches."""

cimport cython
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from metalrt._core.cache cimport PlanCache
from metalrt._core.operands cimport HOST, Operands
from metalrt._core.program cimport MAX_SLOTS, Program
from metalrt._core.values cimport check_bounds
from metalrt._core.view cimport MAX_AXES, View, shape_of

import numpy as np

from metalrt._dtypes import NAMES
from metalrt._plan.layout import Layout


cdef extern from "Python.h":
    int PyUnicode_CHECK_INTERNED(object)

cdef enum:
    _MAX_OPTIONS = 16
    _KEY_WORDS = 2 + MAX_SLOTS * (1 + 2 * MAX_AXES) + 2 * _MAX_OPTIONS

# Named tuples, and strings that are not interned, stand in keys as small numbers. Only those of
# accepted calls are entered.
cdef dict _numbers = {}
cdef PlanCache _hosted_plans = PlanCache()
cdef uint64_t _launchers = 0
cdef Operands _spare = None


cdef struct Key:
    uint64_t words[_KEY_WORDS]
    size_t count
    bint complete  # False if it leaves something out, and so must not find or store a plan


cdef inline void _push(Key *key, uint64_t word) noexcept:
    key.words[key.count] = word
    key.count += 1


cdef inline void _push_view(Key *key, const View *view) noexcept:
    cdef int axis
    if not view:
        _push(key, 0)
        return
    cdef uint64_t *words = key.words + key.count
    key.count += 1 + 2 * view.ndim
    words[0] = 1 | view.writable << 1 | view.dtype << 2 | view.address % 16 << 8 | view.ndim << 12
    for axis in range(view.ndim):
        words[1 + 2 * axis] = view.shape[axis]
        words[2 + 2 * axis] = view.strides[axis] if view.shape[axis] > 1 else 0


cdef int _push_named(Key *key, value) except -1:
    number = _numbers.get(value)
    key.complete &= number is not None
    _push(key, number or 0)


cdef bint _is_named(value) except -1:
    """Whether it is a string, a named tuple, or a plain tuple of those."""
    if type(value) is tuple:
        return all([_is_named(item) for item in <tuple>value])
    return isinstance(value, tuple) or type(value) in (str, np.str_)


cdef int _push_option(Key *key, value) except -1:
    """The type is part of the key: 1, 1.0 and True are equal, but are not checked alike."""
    cdef int overflow = 0
    cdef double number
    cdef uint64_t bits
    if value is None or value is False or value is True:
        _push(key, 0 if value is None else 1 if value is False else 2)
    elif type(value) is int:
        _push(key, 3)
        _push(key, PyLong_AsLongLongAndOverflow(value, &overflow))
        key.complete &= not overflow
    elif type(value) is float:
        number = value
        memcpy(&bits, &number, sizeof(bits))
        _push(key, 4)
        _push(key, bits)
    elif type(value) is str and PyUnicode_CHECK_INTERNED(value):  # as a literal is
        _push(key, 6)
        _push(key, <size_t><void *>value)
    elif _is_named(value):
        _push(key, 5)
        _push_named(key, value)
    elif isinstance(value, np.generic) and type(value.item()) in (bool, int, float):
        _push_option(key, value.item())
    else:
        key.complete = False


cdef object _layout(str name, int slot, const View *view):
    if not view:
        return None
    strides = tuple([view.strides[a] if view.shape[a] > 1 else 0 for a in range(view.ndim)])
    return Layout(
        name, slot, shape_of(view), strides, NAMES[view.dtype], view.address % 16, view.writable
    )


@cython.final
cdef class Delegate:
    """As `out`: `run` returns `handler(op, arrays, options)`, and does nothing itself."""

    cdef object handler

    def __cinit__(self, handler):
        self.handler = handler


@cython.boundscheck(False)
@cython.wraparound(False)
cdef class Launcher:
    """The part of an Op that every call goes through. Op adds `arguments` and `plan`."""

    cdef readonly str name
    cdef readonly tuple names  # of the slots
    cdef readonly tuple list_dtypes  # for each slot, what a list becomes, or None
    cdef readonly tuple results
    cdef readonly bint frameworks
    cdef int argument_count, result_count
    cdef uint64_t number

    def __init__(self, str name, tuple arguments, tuple list_dtypes, tuple results, frameworks):
        global _launchers
        self.name, self.results, self.frameworks = name, results, frameworks
        self.argument_count, self.result_count = len(arguments), len(results)
        outs = [f"out ({result})" for result in results] if self.result_count > 1 else ["out"]
        self.names = (*arguments, *outs[:self.result_count])
        self.list_dtypes = list_dtypes + (None,) * self.result_count
        if len(self.names) > MAX_SLOTS:
            raise ValueError(f"{name} has too many arguments")
        _launchers += 1
        self.number = _launchers

    def run(self, tuple arrays not None, tuple options not None, out):
        """Runs the op. It returns one result bare and several as a tuple, as it takes `out`."""
        global _spare
        if len(arrays) != self.argument_count or len(options) > _MAX_OPTIONS:
            raise TypeError(f"{self.name} takes {self.argument_count} arrays")
        if type(out) is Delegate:
            return (<Delegate>out).handler(self, arrays, options)
        cdef tuple outs = self._outs(out)

        # An Operands is too large to make for every call, so one is kept for the next.
        cdef Operands operands = Operands() if _spare is None else _spare
        _spare = None
        try:
            operands.take(arrays, outs)
            allocated = self._launch(operands, operands.arrays, options)
            if self.result_count == 1:
                return operands.arrays[self.argument_count]
            return tuple(operands.arrays[self.argument_count:operands.count]) if allocated else outs
        finally:
            operands.clear()
            _spare = operands

    def outs(self, out):
        """`out`, as one array or None for each result."""
        return self._outs(out)

    cdef tuple _outs(self, out):
        if self.result_count == 1:
            return (out,)
        if out is None:
            return (None,) * self.result_count
        if isinstance(out, (tuple, list)):
            out = tuple(out)
            if len(<tuple>out) == self.result_count:
                return <tuple>out
        wanted = ", ".join(self.results)
        raise TypeError(f"{self.name}: out must be a tuple ({wanted}), got {out!r:.60}")

    cdef bint _launch(self, Operands operands, list arrays, tuple options) except -1:
        """Returns whether it allocated any result."""
        cdef int slot = 0
        try:
            operands.start()
            if operands.host is not None and not self.frameworks:
                raise TypeError(
                    f"must be a Buffer or a NumPy array, got {type(arrays[0]).__name__}; "
                    "Device.wrap shares a tensor's memory"
                )
            for slot in range(self.argument_count + self.result_count):
                operands.read(slot, <str>self.list_dtypes[slot])
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            message = str(error).lstrip()
            if slot < self.argument_count:  # the readers list all dtypes, and not this argument's
                taken = self.arguments[slot].takes.dtypes
                message = message.replace(", ".join(NAMES), ", ".join(taken))
            raise kind(f"{self.name}: {self.names[slot]} {message}") from None

        cdef Program program = self._program(operands, options)
        if operands.has_values:
            check_bounds(self.name, program.bounds, arrays)
        program.check_overlap(self.name, operands.views)
        operands.launch(program, self.name)
        cdef uint64_t given = program.written & ~program.missing
        if given and operands.host is not None:
            operands.host.wrote([arrays[slot] for slot in range(MAX_SLOTS) if given >> slot & 1])
        return program.missing != 0

    cdef int _fill_key(self, Key *key, Operands operands, tuple options) except -1:
        cdef int slot
        key.count, key.complete = 0, True
        _push(key, self.number)
        if operands.route == HOST:
            _push_named(key, operands.host.target)
        for slot in range(self.argument_count + self.result_count):
            _push_view(key, operands.views[slot])
        for option in options:
            _push_option(key, option)

    cdef Program _program(self, Operands operands, tuple options):
        cdef PlanCache cache = _hosted_plans if operands.route == HOST else operands.queue.plans
        cdef Key key
        self._fill_key(&key, operands, options)
        cdef Program program = cache.find(key.words, key.count) if key.complete else None
        if program is None:
            program = self._plan(operands, options, &key)
            if key.complete:
                cache.store(program)
        return program

    cdef Program _plan(self, Operands operands, tuple options, Key *key):
        cdef int slot
        runner = operands.host if operands.route == HOST else operands.queue.device._registry
        layouts = tuple([
            _layout(self.names[slot], slot, operands.views[slot])
            for slot in range(len(self.names))
        ])
        plan = self.plan(runner.target, layouts, options)
        if not key.complete:
            named = [option for option in options if isinstance(option, (str, tuple))]
            for value in (runner.target, *named):
                _numbers.setdefault(value, len(_numbers) + 1)
            self._fill_key(key, operands, options)

        words = (<char *>key.words)[:key.count * sizeof(uint64_t)]
        try:
            return Program(words, options, plan, layouts)
        except ValueError as error:
            raise ValueError(f"{self.name}: a result or its {str(error).lstrip()}") from None
