"""The built-in architectures. Each file here has its settings, tensors and forward pass."""

import functools
import importlib
import pkgutil

from metalrt.models._layers import Architecture


@functools.cache
def built_in() -> tuple[Architecture, ...]:
    """Every `Architecture` that a file of this folder names at its top level."""
    files = (
        importlib.import_module(f"{__name__}.{x.name}") for x in pkgutil.iter_modules(__path__)
    )
    found = (value for file in files for value in vars(file).values())
    return tuple(value for value in found if isinstance(value, Architecture))
