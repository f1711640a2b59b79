"""Calls an op on MLX arrays: inside the lazy graph on Metal, and at once on the CPU elsewhere."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from metalrt._dtypes import NAMES, SIZES
from metalrt._plan.host import Description, Host
from metalrt._plan.layout import packed_strides
from metalrt._plan.plan import Plan, Target
from metalrt.integrations._mlx.arguments import (
    DTYPE_NAMES,
    DTYPES,
    NewState,
    State,
    converted_in,
    invoke,
    note,
)
from metalrt.integrations._mlx.cpu import on_cpu
from metalrt.integrations._mlx.graph import Step, add_steps, steps_of

# MLX itself needs simdgroup_matrix. It does not report the number of cores.
_TARGET = Target("metal", 32, has_matrix=True)
_REGION_BITS = 48
_CACHE_LIMIT = 1024

# By the identity of a plan, which the entry keeps alive.
_steps: dict[int, tuple[Plan, tuple[Step, ...]]] = {}
# By a call's signature. Tracing an op takes longer than adding its kernels to the graph.
_recipes: dict[Any, "_Recipe"] = {}


@dataclasses.dataclass(slots=True, eq=False)
class _Operand:
    """Stands for a contiguous MLX array while an op is traced."""

    _metalrt_host: Host
    shape: tuple[int, ...]
    dtype: str
    source: Any = None  # its position among the call's arrays, a constant, or None if it is written
    swapped: bool = False
    slot: int = -1


class _Recipe(NamedTuple):
    """What a call adds to the graph. It holds none of the caller's arrays."""

    steps: tuple[Step, ...]
    sources: list[Any]  # by slot, as in _Operand
    forms: list[Any]
    returned: tuple[Any, ...]  # with operands in place of arrays


class _Tracer(Host):
    """Makes one call of an op, and keeps its plan instead of running it."""

    target = _TARGET

    def __init__(self, aligned: bool) -> None:
        self.aligned = aligned
        self.plan: Any = None
        self.operands: list[Any] = []
        self._positions = itertools.count()
        self._regions = itertools.count(1)

    def operand(self, argument: Any) -> Any:
        array, swapped = argument if isinstance(argument, State) else (argument, False)
        position = next(self._positions)
        dtype = DTYPE_NAMES.get(array.dtype) or str(array.dtype).rpartition(".")[2]
        source = None if isinstance(argument, NewState) else position
        return _Operand(self, array.shape, dtype, source, swapped)

    def describe(self, array: Any) -> Description:
        if not isinstance(array, _Operand):
            raise TypeError(f"must be an MLX array, got {type(array).__name__}")
        if array.dtype not in SIZES:
            raise TypeError(f"must be one of {', '.join(NAMES)}, got {array.dtype}")
        address = next(self._regions) << _REGION_BITS
        if array.source is not None and not self.aligned:
            address += SIZES[array.dtype]
        shape, strides = array.shape, packed_strides(array.shape, 1)
        if array.swapped:
            shape, strides = shape[:-2] + shape[:-3:-1], strides[:-2] + strides[:-3:-1]
        return address, shape, strides, array.dtype

    def empty(self, shape: tuple[int, ...], dtype: str) -> _Operand:
        return _Operand(self, shape, dtype)

    def upload(self, values: np.ndarray) -> Any:
        return _Operand(self, values.shape, values.dtype.name, mx.array(values))

    def launch(self, plan: Plan, arrays: list[Any]) -> None:
        self.plan, self.operands = plan, arrays


def _remember(cache: dict[Any, Any], key: Any, value: Any) -> None:
    if len(cache) >= _CACHE_LIMIT:
        cache.clear()
    cache[key] = value


def _trace(op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Recipe:
    tracer = _Tracer(aligned=False)
    returned = invoke(op, args, kwargs, tracer.operand)
    plan, operands = tracer.plan, tracer.operands
    if plan is None:
        raise TypeError(f"{op.__name__}: the first argument must be an MLX array")
    entry = _steps.get(id(plan))
    if entry is None:
        hopeful = _Tracer(aligned=True)
        invoke(op, args, kwargs, hopeful.operand)
        entry = plan, steps_of(plan, hopeful.plan, len(operands) - len(plan.results))
        _remember(_steps, id(plan), entry)
    for slot, operand in enumerate(operands):
        if operand is not None:
            operand.slot = slot
    sources = [operand and operand.source for operand in operands] + [None] * len(plan.scratch)
    return _Recipe(entry[1], sources, [*operands, *plan.scratch], returned)


def _on_metal(op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    arrays: list[Any] = []
    signature: list[Any] = [op, *kwargs]
    complete = note((*args, *kwargs.values()), arrays, signature)
    recipe = _recipes.get(key := tuple(signature)) if complete else None
    if recipe is None:
        recipe = _trace(op, args, kwargs)
        if complete:
            _remember(_recipes, key, recipe)
    values = [arrays[source] if type(source) is int else source for source in recipe.sources]
    add_steps(recipe.steps, values, recipe.forms)

    def written(operand: _Operand) -> Any:
        # No dispatch writes an array without elements.
        value = values[operand.slot]
        return mx.zeros(operand.shape, DTYPES[operand.dtype]) if value is None else value

    return converted_in(recipe.returned, (_Operand,), written)


def uses_metal() -> bool:
    return bool(mx.metal.is_available() and mx.default_device() == mx.gpu)


def call(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """The op's result, then the value of each NewState among the keyword arguments."""
    return (_on_metal if uses_metal() else on_cpu)(op, args, kwargs)
