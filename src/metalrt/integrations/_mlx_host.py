"""Calls an op on MLX arrays: inside the lazy graph on Metal, and at once on the CPU elsewhere."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from metalrt._dtypes import NAMES, SIZES, to_numpy
from metalrt._plan.host import Description, Host
from metalrt._plan.plan import Plan, Target
from metalrt._plan.tensor import packed_strides
from metalrt.integrations._mlx_graph import DTYPES, Step, add_steps, steps_of

# MLX itself needs bfloat and simdgroup_matrix. It does not report the number of cores.
_TARGET = Target("metal", 32, has_matrix=True, has_bfloat=True)
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_REGION_BITS = 48
_CACHE_LIMIT = 1024

# By the identity of a plan, which the entry keeps alive.
_steps: dict[int, tuple[Plan, tuple[Step, ...]]] = {}


class State(NamedTuple):
    """A state argument. With `swapped`, the op takes it with its last two axes exchanged."""

    array: Any
    swapped: bool = False


class NewState(State):
    """An argument that receives the new value of a state, in an array of the same form."""


@dataclasses.dataclass(slots=True)
class _Operand:
    """A contiguous MLX array, or the place of one that the plan will write."""

    _metalrt_host: Host
    value: Any
    shape: tuple[int, ...]
    dtype: str
    swapped: bool = False


def _converted(value: Any, kinds: tuple[type, ...], convert: Callable[[Any], Any]) -> Any:
    """Converts what is of the given kinds, in tuples and dataclasses too. The rest is kept."""
    if isinstance(value, kinds):
        return convert(value)
    if type(value) is tuple:
        return tuple([_converted(item, kinds, convert) for item in value])
    if hasattr(value, "__dataclass_fields__") and not isinstance(value, type):
        old = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
        new = {name: convert(item) for name, item in old.items() if isinstance(item, kinds)}
        return type(value)(**old | new) if new else value
    return value


def _invoke(
    op: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    convert: Callable[[Any], Any],
) -> tuple[Any, ...]:
    """The op's result and the new states, on the arrays that `convert` makes."""
    kinds = (mx.array, State)
    converted = {name: _converted(value, kinds, convert) for name, value in kwargs.items()}
    result = op(*_converted(args, kinds, convert), **converted)
    return result, *[converted[name] for name in kwargs if isinstance(kwargs[name], NewState)]


class _Tracer(Host):
    """Makes one call of an op, and keeps its plan instead of running it."""

    target = _TARGET

    def __init__(self, aligned: bool) -> None:
        self.aligned = aligned
        self.plan: Any = None
        self.operands: list[Any] = []
        self._regions = 0

    def operand(self, argument: Any) -> Any:
        array, swapped = argument if isinstance(argument, State) else (argument, False)
        if not isinstance(array, mx.array):
            return array
        value = None if isinstance(argument, NewState) else array
        dtype = _NAMES.get(array.dtype) or str(array.dtype).rpartition(".")[2]
        return _Operand(self, value, array.shape, dtype, swapped)

    def describe(self, array: Any) -> Description:
        if not isinstance(array, _Operand):
            raise TypeError(f"must be an MLX array, got {type(array).__name__}")
        if array.dtype not in SIZES:
            raise TypeError(f"must be one of {', '.join(NAMES)}, got {array.dtype}")
        self._regions += 1
        address = self._regions << _REGION_BITS
        if array.value is not None and not self.aligned:
            address += SIZES[array.dtype]
        shape, strides = array.shape, packed_strides(array.shape, 1)
        if array.swapped:
            shape, strides = shape[:-2] + shape[:-3:-1], strides[:-2] + strides[:-3:-1]
        return address, shape, strides, array.dtype

    def empty(self, shape: tuple[int, ...], dtype: str) -> _Operand:
        return _Operand(self, None, shape, dtype)

    def upload(self, values: np.ndarray) -> Any:
        return self.operand(mx.array(values))

    def launch(self, plan: Plan, arrays: list[Any]) -> None:
        self.plan, self.operands = plan, arrays


def _on_metal(op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tracer = _Tracer(aligned=False)
    returned = _invoke(op, args, kwargs, tracer.operand)
    plan, operands = tracer.plan, tracer.operands
    if plan is None:
        raise TypeError(f"{op.__name__}: the first argument must be an MLX array")
    entry = _steps.get(id(plan))
    if entry is None:
        hopeful = _Tracer(aligned=True)
        _invoke(op, args, kwargs, hopeful.operand)
        if len(_steps) >= _CACHE_LIMIT:
            _steps.clear()
        arguments = len(operands) - len(plan.results)
        entry = _steps[id(plan)] = plan, steps_of(plan, hopeful.plan, arguments)

    values = [operand and operand.value for operand in operands] + [None] * len(plan.scratch)
    add_steps(entry[1], values, [*operands, *plan.scratch])
    for operand, value in zip(operands, values, strict=False):
        if operand is not None:
            # No dispatch writes an array without elements.
            operand.value = (
                mx.zeros(operand.shape, DTYPES[operand.dtype]) if value is None else value
            )
    return _converted(returned, (_Operand,), lambda operand: operand.value)


def _to_numpy(argument: Any) -> Any:
    array, swapped = argument if isinstance(argument, State) else (argument, False)
    if not isinstance(array, mx.array):
        return array
    if array.dtype == mx.bfloat16:
        values = np.asarray(array.view(mx.uint16)).view(to_numpy("bfloat16"))
    else:
        values = np.asarray(array)
    if isinstance(argument, NewState):
        values = np.empty(values.shape, values.dtype)
    elif isinstance(argument, State):
        values = np.ascontiguousarray(values)  # the ops refuse some layouts, which MLX hides
    return values.swapaxes(-1, -2) if swapped else values


def _from_numpy(values: np.ndarray) -> mx.array:
    if values.dtype.name == "bfloat16":
        return mx.array(values.view(np.uint16)).view(mx.bfloat16)
    return mx.array(values)


def _on_cpu(op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result, *states = _invoke(op, args, kwargs, _to_numpy)
    forms = [value for value in kwargs.values() if isinstance(value, NewState)]
    states = [s.swapaxes(-1, -2) if f.swapped else s for s, f in zip(states, forms, strict=True)]
    return _converted((result, *states), (np.ndarray,), _from_numpy)


def uses_metal() -> bool:
    return bool(mx.metal.is_available() and mx.default_device() == mx.gpu)


def call(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """The op's result, then the value of each NewState among the keyword arguments."""
    return (_on_metal if uses_metal() else _on_cpu)(op, args, kwargs)
