"""What a framework's adapter supplies so that the ops can run on that framework's arrays."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Generic, NoReturn

import numpy as np

from metalrt._plan.plan import Plan, Target
from metalrt._types import A, Array


class Host(ABC, Generic[A]):
    """One framework's arrays on one of its devices. Plans are cached per target.

    If `device` is a metalrt Device, plans run through the bridge on raw addresses, on `stream()`.
    Otherwise they go to `launch`, and addresses only need to show alignment and overlap.
    """

    target: Target
    device: object = None
    reader: object = None  # a TensorReader, which spares most arrays a call of `describe`

    @abstractmethod
    def describe(self, array: A) -> tuple[int, Sequence[int], Sequence[int], str]:
        """The address of the first element, the shape, the strides in elements, and the dtype.

        Raises TypeError or ValueError, worded to follow an argument's name ("must be ...").
        """

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: str) -> A:
        """A new contiguous array, aligned to 16 bytes."""

    @abstractmethod
    def wrote(self, arrays: list[object]) -> None:
        """Hears which of the caller's own arrays a call has written: states, and `out`."""

    def upload(self, values: np.ndarray) -> A:
        """On a GPU, an array of the same shape and dtype that holds a call's number or list."""
        raise NotImplementedError

    def stream(self) -> int:
        return 0

    def launch(self, plan: Plan, arrays: list[A | None]) -> None:
        """Runs a plan on its arguments and results (None where absent), supplying its scratch."""
        raise NotImplementedError


_Resolver = Callable[[object], Host[Array] | None]
_resolvers: dict[type, _Resolver] = {}


def _refuse_mlx(array: object) -> NoReturn:
    raise TypeError("must not be an MLX array; metalrt.integrations.mlx has the ops for those")


def _resolver(kind: type) -> _Resolver:
    """Goes by the names of classes, so that no framework is imported for another's sake."""
    classes = {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}
    if ("torch", "Tensor") in classes:
        found: _Resolver = importlib.import_module("metalrt.integrations._torch.native").host_of
        return found
    return _refuse_mlx if ("mlx", "array") in classes else lambda array: None


def host_of(array: object) -> Host[Array] | None:
    """The host of a framework's array. It raises as `Host.describe` does."""
    kind = type(array)
    return (_resolvers.get(kind) or _resolvers.setdefault(kind, _resolver(kind)))(array)
