"""What the loader must know of an architecture."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from metalrt.models._checkpoints.settings import Settings
from metalrt.models._checkpoints.tensors import Container, Shape
from metalrt.models._checkpoints.weights import Weights
from metalrt.models._gguf import Header
from metalrt.models._network import Network


@dataclasses.dataclass(frozen=True)
class GGUFNames:
    """What GGUF calls an architecture and its parts, where that differs from Llama's.

    Attributes:
        name: The value of `general.architecture`.
        keys: From keys of config.json to those that follow the name in the metadata.
        tensors: From transformers' modules to GGUF's, both without the layer's prefix. A tuple
            has the names that different converters give.
        interleaved: Whether the converter reorders the rows of q and k, so that RoPE turns
            neighbours.
        settings: Gives the keys of config.json that take more than a new name, from the metadata
            and the shapes of the file's tensors.
    """

    name: str
    keys: Mapping[str, str] = dataclasses.field(default_factory=dict)
    tensors: Mapping[str, str | tuple[str, ...]] = dataclasses.field(default_factory=dict)
    interleaved: bool = False
    settings: Callable[[Settings, Mapping[str, Shape]], Mapping[str, object]] | None = None


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A kind of model that `load` can run.

    Attributes:
        model_types: Its names in config.json, without any "_text" at their end.
        build: Makes the network. It is called more than once, first to check the files with nothing
            allocated, so it must ask for the same tensors each time, and must run no op.
        gguf: None if GGUF has no name of its own for it.
    """

    model_types: tuple[str, ...]
    build: Callable[[Settings, Weights], Network]
    gguf: GGUFNames | None = None


class Checkpoint(NamedTuple):
    """
    Attributes:
        sampling: The keywords for `Sampling` that the files set.
        text: Where its tokenizer is.
    """

    architecture: Architecture
    config: Settings
    tensors: Container
    stop_tokens: frozenset[int]
    sampling: dict[str, object]
    text: Path | Header
