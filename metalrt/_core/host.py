"""Finds what runs the ops on a framework's array: a `TorchHost` of integrations/_torch/host.py."""

import importlib
from collections.abc import Callable
from typing import NoReturn

_Resolver = Callable[[object], object]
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


def host_of(array: object) -> object:
    """None if it is no framework's. An error is worded to follow the argument's name."""
    kind = type(array)
    return (_resolvers.get(kind) or _resolvers.setdefault(kind, _resolver(kind)))(array)
