"""What a framework's adapter supplies so that the ops can run on that framework's arrays."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from metalrt._plan.plan import Plan, Target

# By the top-level package of an array's class. Each module has `host_of(array) -> Host`.
_ADAPTERS = {"torch": "metalrt.integrations._torch.native"}
_resolvers: dict[type, Any] = {}

# The address of the first element, the shape, the strides in elements, and the dtype's name.
Description = tuple[int, Sequence[int], Sequence[int], str]


class Host(ABC):
    """One framework's arrays on one of its devices. Plans are cached per target.

    If `device` is a metalrt Device, plans run through the bridge on raw addresses, on `stream()`.
    Otherwise they go to `launch`, and addresses only need to show alignment and overlap.
    """

    target: Target
    device: Any = None
    reader: Any = None  # a TensorReader, which spares most arrays a call of `describe`

    @abstractmethod
    def describe(self, array: Any) -> Description:
        """Raises TypeError or ValueError, worded to follow an argument's name ("must be ...")."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        """A new contiguous array, aligned to 16 bytes."""

    @abstractmethod
    def upload(self, values: np.ndarray) -> Any:
        """An array of the same shape and dtype that holds a call's Python number or list."""

    def wrote(self, arrays: list[Any]) -> None:  # noqa: B027
        """Hears which of the caller's own arrays a call has written: states, and `out`."""

    def stream(self) -> int:
        return 0

    def launch(self, plan: Plan, arrays: list[Any]) -> None:
        """Runs a plan on its arguments and results (None where absent), supplying its scratch."""
        raise NotImplementedError


def _own_host(array: Any) -> Any:
    return getattr(array, "_metalrt_host", None)


def host_of(array: Any) -> Host | None:
    """The host of a framework's array, or of any object that names one as `_metalrt_host`."""
    kind = type(array)
    resolver = _resolvers.get(kind)
    if resolver is None:
        packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
        adapter = next((_ADAPTERS[name] for name in packages if name in _ADAPTERS), None)
        resolver = importlib.import_module(adapter).host_of if adapter else _own_host
        _resolvers[kind] = resolver
    host: Host | None = resolver(array)
    return host
