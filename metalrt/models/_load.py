"""From a source, or from a config alone, to a network on a device."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import metalrt
from metalrt import Device
from metalrt.models._checkpoints.assemble import assemble
from metalrt.models._checkpoints.config import read_config
from metalrt.models._checkpoints.gguf import read_gguf
from metalrt.models._checkpoints.random import random_checkpoint
from metalrt.models._checkpoints.safetensors import read_folder, read_settings
from metalrt.models._checkpoints.settings import Settings
from metalrt.models._network import Network
from metalrt.models._source import Source, locate


class Loaded(NamedTuple):
    """
    Attributes:
        stop_tokens: Those in the configs or the metadata. The tokenizer may name more.
        sampling: The keywords for `Sampling` that the checkpoint sets.
        files: Its folder, or its first GGUF file.
    """

    network: Network
    stop_tokens: frozenset[int]
    sampling: dict[str, float]
    files: Path


def load_network(
    source: Source, *, device: Device | None = None, quantize: str | None = None
) -> Loaded:
    """Every check of the files comes before the first allocation."""
    if quantize not in (None, "Q8_0", "Q4_0"):
        raise ValueError(f"quantize must be None, 'Q8_0' or 'Q4_0', got {quantize!r}")
    if not isinstance(device := metalrt.device() if device is None else device, Device):
        raise TypeError(f'device must be a Device, such as metalrt.device("cpu"), got {device!r}')
    path = locate(source, tensors=False)
    if not path.is_file():
        read_config(read_settings(path))  # before a download of gigabytes
    path = locate(source)
    checkpoint = read_gguf(path) if path.is_file() else read_folder(path)
    network = assemble(checkpoint, device, quantize, str(path))
    stops = frozenset(x for x in checkpoint.stop_tokens if 0 <= x < network.vocabulary)
    return Loaded(network, stops, checkpoint.sampling, path)


def random_network(
    config: Mapping[str, object],
    *,
    device: Device | None = None,
    format: str = "Q4_0",
    seed: int = 0,
) -> Network:
    """`config` is as in config.json. `format` is a GGUF type, or one of "MLX4" to "MLX8"."""
    checkpoint = random_checkpoint(read_config(Settings(Path("config"), config)), format, seed)
    return assemble(checkpoint, device or metalrt.device(), None, "random weights")
