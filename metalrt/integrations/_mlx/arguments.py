"""Finds and replaces the MLX arrays among an op's arguments."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import mlx.core as mx

from metalrt._dtypes import NAMES

DTYPES = {name: getattr(mx, name) for name in NAMES}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_PLAIN = frozenset((type(None), bool, int, float, str))


class State(NamedTuple):
    """A state argument. With `swapped`, the op takes it with its last two axes exchanged."""

    array: Any
    swapped: bool = False


class NewState(State):
    """An argument that receives the new value of a state, in an array of the same form."""


@functools.cache
def _fields(kind: type) -> tuple[str, ...]:
    return (
        tuple(f.name for f in dataclasses.fields(kind) if f.init)
        if dataclasses.is_dataclass(kind)
        else ()
    )


def converted_in(value: Any, kinds: tuple[type, ...], convert: Callable[[Any], Any]) -> Any:
    """Converts what is of the given kinds, in tuples and dataclasses too. The rest is kept."""
    if isinstance(value, kinds):
        return convert(value)
    kind: type = type(value)
    if kind is tuple:
        return tuple([converted_in(item, kinds, convert) for item in value])
    if names := _fields(kind):
        return kind(**{name: converted_in(getattr(value, name), kinds, convert) for name in names})
    return value


def note(values: Iterable[Any], arrays: list[Any], signature: list[Any]) -> bool:
    """Collects the arrays in the order of `converted_in`, and all else that decides a recipe.

    It returns False if there is something that a signature cannot describe.
    """
    complete = True
    for value in values:
        kind: type = type(value)
        if isinstance(value, mx.array):
            arrays.append(value)
            signature += value.shape, DTYPE_NAMES.get(value.dtype)
        elif kind in _PLAIN:
            signature += kind, value
        elif isinstance(value, State):
            signature += kind, value.swapped
            complete &= note(value[:1], arrays, signature)
        else:
            items = value if kind is tuple else [getattr(value, name) for name in _fields(kind)]
            signature += kind, len(items)
            complete &= note(items, arrays, signature) and len(items) > 0
    return complete


def invoke(
    op: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    convert: Callable[[Any], Any],
) -> tuple[Any, ...]:
    """The op's result and the new states, on the arrays that `convert` makes."""
    kinds = (mx.array, State)
    args = converted_in(args, kinds, convert)
    converted = {name: converted_in(value, kinds, convert) for name, value in kwargs.items()}
    result = op(*args, **converted)
    return result, *[converted[name] for name in kwargs if isinstance(kwargs[name], NewState)]
