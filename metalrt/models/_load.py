"""From a source, or from a config alone, to a network on a device."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import metalrt
from metalrt import Device
from metalrt.models._architectures import built_in
from metalrt.models._checkpoints.architecture import Architecture
from metalrt.models._checkpoints.gguf import read_gguf
from metalrt.models._checkpoints.random import RandomTensors
from metalrt.models._checkpoints.safetensors import read_folder, read_settings, text_model
from metalrt.models._checkpoints.settings import Settings
from metalrt.models._checkpoints.weights import Weights, assemble, check
from metalrt.models._network import Network
from metalrt.models._source import Source, locate
from metalrt.models._text import Tokenizer, capture_tokenizer


class Loaded(NamedTuple):
    """
    Attributes:
        stop_tokens: Those in the configs or the metadata. The tokenizer may name more.
        sampling: The keywords for `Sampling` that the checkpoint sets.
        files: Its folder, or its first GGUF file.
        tokenizer: Builds it, from bytes that were read before the weights.
    """

    network: Network
    stop_tokens: frozenset[int]
    sampling: dict[str, object]
    files: Path
    tokenizer: Callable[[], Tokenizer | None]


def load_network(
    source: Source,
    *,
    device: Device | str | None = None,
    quantize: str | None = None,
    architecture: Architecture | None = None,
) -> Loaded:
    """Every check of the files comes before the first allocation."""
    if quantize is not None and (quantize := str(quantize).upper()) not in ("Q8_0", "Q4_0"):
        raise ValueError(f"quantize must be None, 'Q8_0' or 'Q4_0', got {quantize!r}")
    if device is None or isinstance(device, str):
        device = metalrt.device(device)
    if not isinstance(device, Device):
        raise TypeError(f'device must be a Device, or a name such as "cpu", got {device!r}')
    if not isinstance(architecture, Architecture | None):
        raise TypeError(f"architecture must be a layers.Architecture, got {architecture!r}")
    is_own = architecture is not None
    path, known = locate(source, tensors=False), [architecture] if architecture else built_in()
    if not path.is_file() and path != Path(os.path.expanduser(source)):
        # The config is checked alone first, before a download of gigabytes.
        architecture, config = text_model(read_settings(path), known)
        check(partial(architecture.build, config), config, RandomTensors(), device)
    path = locate(source)
    read = read_gguf if path.is_file() else read_folder
    architecture, config, tensors, stops, sampling, text = read(path, known)
    tokenizer = capture_tokenizer(text)

    def build(weights: Weights) -> Network:
        network = architecture.build(config, weights)
        if is_own:
            config.check_family()
        return network

    network = assemble(build, config, tensors, device, quantize)
    stops = frozenset(x for x in stops if 0 <= x < network.vocabulary)
    return Loaded(network, stops, sampling, path, tokenizer)


def random_network(
    config: Mapping[str, object],
    *,
    device: Device | None = None,
    format: str = "Q4_0",
    seed: int = 0,
) -> Network:
    """`config` is as in config.json. `format` is a GGUF type, or one of "MLX4" to "MLX8"."""
    architecture, text = text_model(Settings(Path("config"), config), built_in())
    build, tensors = partial(architecture.build, text), RandomTensors(format, seed)
    return assemble(build, text, tensors, device or metalrt.device())
