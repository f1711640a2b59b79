"""The types in the ops' public signatures, and what a public class shows of its own."""

import inspect
from collections.abc import Callable, Sequence
from typing import Literal, Protocol, TypeAlias, TypeVar

import numpy as np


class Array(Protocol):
    """A Buffer, a NumPy array, or a framework's tensor."""

    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def ndim(self) -> int: ...


Storage: TypeAlias = Literal["shared", "private", "local"]

# An op returns the kind of its first argument.
A = TypeVar("A", bound=Array)

# Small arguments may also be Python numbers and lists.
Ints: TypeAlias = Array | int | np.integer | Sequence["Ints"]
Numbers: TypeAlias = Array | float | np.number | Sequence["Numbers"]

C = TypeVar("C", bound=type)


def constructor_shows(*public: str) -> Callable[[C], C]:
    """Hides a class's other `__init__` parameters from `help()` and the API reference.

    It is for the classes that users get from a function, whose parameters are internal objects.
    """

    def decorate(cls: C) -> C:
        init = vars(cls)["__init__"]
        parameters = inspect.signature(init).parameters
        init.__signature__ = inspect.Signature([parameters[name] for name in ("self", *public)])
        return cls

    return decorate
