"""The tiny models of every file in architectures/."""

import importlib
import pkgutil

from tests.models.checkpoints import architectures
from tests.models.checkpoints.architectures.qwen3_5 import WIDE  # noqa: F401

_FILES = [
    importlib.import_module(f"{architectures.__name__}.{file.name}")
    for file in pkgutil.iter_modules(architectures.__path__)
]
FILES = {name: file.__file__ for file in _FILES for name in file.MODELS}
MODELS = {name: model for file in _FILES for name, model in file.MODELS.items()}
CONFIGS = {name: model.config for name, model in MODELS.items()}
