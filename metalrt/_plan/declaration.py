"""Reads an op's arrays and options from the signature of its planning function.

Its positional parameters after the Planner are arrays, annotated as below, or NamedTuples of
them. Its keyword-only parameters are options, which are checked against their annotations.
"""

import inspect
import math
import typing
from collections.abc import Callable, Iterator
from typing import Annotated, Literal, NamedTuple

from metalrt._dtypes import FLOATS
from metalrt._plan.checks import refuse
from metalrt._plan.layout import Layout


class Takes(NamedTuple):
    """What an array may be. A string beside it in `Annotated` is its name in messages."""

    dtypes: tuple[str, ...]
    lists: bool = False  # also a Python number or list, which becomes the first of the dtypes
    state: bool = False  # it is never staged, so the op may write it where it lies


Floats = Annotated[Layout, Takes(FLOATS)]
SmallFloats = Annotated[Layout, Takes(FLOATS, lists=True)]
SmallInts = Annotated[Layout, Takes(("int32",), lists=True)]
State = Annotated[Layout, Takes(FLOATS, state=True)]


class Argument(NamedTuple):
    name: str
    takes: Takes
    optional: bool

    def check(self, array: Layout | None) -> None:
        name, dtypes = self.name, self.takes.dtypes
        if array is None:
            if not self.optional:
                raise TypeError(f"{name} must be an array, got None")
        elif array.dtype not in dtypes:
            raise TypeError(f"{name} must be {' or '.join(dtypes)}, got {array.dtype}")
        elif self.takes.state and array.size:
            if array.alignment < array.itemsize:
                raise ValueError(
                    f"{name} must be aligned to its elements, since it is never copied"
                )
            if array.ndim >= 2 and not (array.unit_stride(-1) or array.unit_stride(-2)):
                expectation = "have a unit stride in one of its last two axes"
                got = f"byte strides {array.byte_strides}"
                refuse(name, f"{expectation}, since it is never copied", got)


class Option(NamedTuple):
    name: str
    kind: object
    optional: bool

    def check(self, value: object) -> None:
        name, kind = self.name, self.kind
        if value is None and self.optional:
            return
        if kind is bool or typing.get_origin(kind) is Literal:
            choices = typing.get_args(kind) or (False, True)
            if not any(type(value) is type(choice) and value == choice for choice in choices):
                refuse(name, f"be one of {', '.join(map(repr, choices))}", repr(value))
        elif kind is int and type(value) is not int:
            raise TypeError(f"{name} must be an int, got {value!r}")
        elif kind is float:
            if type(value) is not int and type(value) is not float:
                raise TypeError(f"{name} must be a number, got {value!r}")
            if not (abs(value) < 3.4e38 and math.isfinite(value)):
                refuse(name, "be finite in float32", value)


def _without_none(annotation: object) -> tuple[object, bool]:
    members = typing.get_args(annotation)
    return (members[0], True) if type(None) in members else (annotation, False)


def _arguments(name: str, annotation: object) -> Iterator[Argument]:
    if isinstance(annotation, type):
        for field in inspect.get_annotations(annotation).items():
            yield from _arguments(*field)
    else:
        kind, optional = _without_none(annotation)
        _, takes, *renamed = typing.get_args(kind)
        yield Argument(renamed[0] if renamed else name, takes, optional)


def _filled(annotation: object, arrays: Iterator[Layout | None]) -> object:
    if not isinstance(annotation, type):
        return next(arrays)
    fields = inspect.get_annotations(annotation).values()
    return annotation(*[_filled(field, arrays) for field in fields])


class Declaration:
    def __init__(self, function: Callable[..., None]) -> None:
        _, *parameters = inspect.signature(function).parameters.values()
        self._arrays = {p.name: p.annotation for p in parameters if p.kind is not p.KEYWORD_ONLY}
        self.arguments = tuple(a for item in self._arrays.items() for a in _arguments(*item))
        self.options = tuple(
            Option(p.name, *_without_none(p.annotation)) for p in parameters[len(self._arrays) :]
        )

    def grouped(self, arrays: Iterator[Layout | None]) -> list[object]:
        """The function's positional arguments, from one array for each of `arguments`."""
        return [_filled(annotation, arrays) for annotation in self._arrays.values()]
