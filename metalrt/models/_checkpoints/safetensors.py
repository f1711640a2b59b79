"""Folders of safetensors, as transformers and mlx-lm write them."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import ClassVar

import numpy as np

from metalrt.models._checkpoints.config import Config, read_config
from metalrt.models._checkpoints.defaults import sampling_defaults
from metalrt.models._checkpoints.gather import BA, GATE_UP, QKVZ, Fusion, gather
from metalrt.models._checkpoints.settings import Settings
from metalrt.models._checkpoints.shapes import Shape
from metalrt.models._checkpoints.tensors import (
    FLOATS,
    Checkpoint,
    Inventory,
    Stored,
    Tensor,
    map_file,
)
from metalrt.models._extra import models_extra
from metalrt.models._source import read_json, refuse_pointer

_PREFIX = re.compile(r"^(model\.|language_model\.)+")
_SKIPPED = re.compile(r"(visual|vision_tower|mtp)\.|.*\.rotary_emb\.inv_freq$")
_FOR_GGUF = "For GGUF, give the file itself: its path, or owner/name:file.gguf on the hub"
_MLX_BITS, _MLX_GROUPS = (2, 3, 4, 5, 6, 8), (32, 64, 128)


def read_settings(folder: Path) -> Settings:
    """The folder's config.json, if that is of a model that can run."""
    path = folder / "config.json"
    if not path.exists():
        raise ValueError(f"{folder}: there is no config.json. {_FOR_GGUF}")
    settings = Settings(path, read_json(path))
    for key in ("quantization", "quantization_config"):
        quantization = settings.section(key)
        quantization.choice("quant_method", None)  # GPTQ, AWQ, FP8 and their like
        quantization.choice("mode", "affine")
    return settings


def read_folder(folder: Path) -> Checkpoint:
    settings = read_settings(folder)
    config, inventory = read_config(settings), read_inventory(folder)
    # Some tied checkpoints hold the head as well. transformers then uses it, if it differs.
    twice = config.tied and "lm_head.weight" in inventory
    tensors = gather(
        config._replace(tied=config.tied and not twice), _Safetensors(config, inventory)
    )
    inventory.finish()
    if twice and _equal(tensors["lm_head.weight"], tensors["embed_tokens.weight"]):
        del tensors["lm_head.weight"]

    path = folder / "generation_config.json"
    generation = Settings(path, read_json(path) if path.exists() else {})
    stops = [
        token
        for part in (settings, settings.section("text_config"), generation)
        for token in part.items("eos_token_id", int)
    ]
    return Checkpoint(config, tensors, frozenset(stops), sampling_defaults(generation))


def read_inventory(folder: Path) -> Inventory:
    """The folder's tensors, without the prefixes that differ between writers."""
    inventory = Inventory(folder)
    for path in _shards(folder):
        for full_name, stored in _read_shard(path):
            name = _PREFIX.sub("", full_name)
            if not _SKIPPED.match(name):
                inventory.add(name, stored)
    return inventory


def _shards(folder: Path) -> list[Path]:
    present = {path.name for path in folder.glob("model*.safetensors") if path.exists()}
    index = folder / "model.safetensors.index.json"
    if "model.safetensors" in present:
        return [folder / "model.safetensors"]
    if index.exists():
        named = set(
            map(str, Settings(index, read_json(index)).section("weight_map").values.values())
        )
        missing = sorted(name for name in named if not (folder / name).is_file())
        # Converters may copy the index of their source, which then names none of the files.
        if len(missing) < len(named) or not present:
            if missing:
                raise ValueError(f"{folder / missing[0]}: this shard is missing")
            present = named
    if not present:  # many repositories of GGUF files have a config.json too
        raise ValueError(
            f"{folder}: there is no model.safetensors. Pickles (.bin) are not read. {_FOR_GGUF}"
        )
    return [folder / name for name in sorted(present)]


def _read_shard(path: Path) -> Iterator[tuple[str, Stored]]:
    with models_extra():
        import safetensors

    refuse_pointer(path)
    # The library checks the header against the file. Its tensors are copies, so we map our own.
    try:
        safetensors.safe_open(path, "numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise ValueError(f"{path}: truncated or damaged safetensors file: {error}") from None
    data = map_file(path)
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    for name, entry in json.loads(data[8:start].tobytes()).items():
        if name != "__metadata__":
            first, last = entry["data_offsets"]
            shape = tuple(entry["shape"])
            yield name, Stored(path, shape, entry["dtype"], data[start + first : start + last])


def _equal(first: Tensor, second: Tensor) -> bool:
    def pieces(tensor: Tensor) -> list[np.ndarray]:
        return [x for array in tensor.read() for x in np.array_split(array.view(np.uint16), 256)]

    return first.format == second.format and all(map(np.array_equal, pieces(first), pieces(second)))


def take_tensor(inventory: Inventory, name: str, shape: Shape) -> Tensor:
    """Floats, or MLX's quantised form. The config can be wrong about that, but shapes cannot."""
    module = name.removesuffix(".weight")
    if f"{module}.scales" not in inventory:
        return inventory.take(name, shape, list(FLOATS))
    data, scales = inventory.peek(name), inventory.peek(f"{module}.scales")
    if scales.type == "U8":
        raise inventory.error(name, "is mxfp4, nvfp4 or mxfp8; of MLX's modes only affine loads")
    *outer, width = shape
    bits = next((n for n in _MLX_BITS if data.shape == (*outer, width * n / 32)), None)
    if not bits or scales.shape not in [(*outer, width / group) for group in _MLX_GROUPS]:
        raise inventory.error(
            name,
            f"must hold {list(shape)} weights of {_MLX_BITS} bits in groups of {_MLX_GROUPS}, "
            f"got {list(data.shape)} words and {list(scales.shape)} scales",
        )
    parts = [
        inventory.take(name, data.shape, ["U32"]),
        inventory.take(f"{module}.scales", scales.shape, list(FLOATS)),
        inventory.take(f"{module}.biases", scales.shape, [scales.type]),
    ]
    nbytes = sum(part.nbytes for part in parts)
    return Tensor(shape, f"MLX{bits}", nbytes, lambda: [part.read()[0] for part in parts])


class _Safetensors:
    fusions: ClassVar[Mapping[str, Fusion]] = {
        "linear_attn.in_proj_qkvz.weight": Fusion(QKVZ, by_key_head=True),
        "linear_attn.in_proj_ba.weight": Fusion(BA, by_key_head=True),
        "mlp.experts.gate_up_proj": Fusion(GATE_UP),
    }

    def __init__(self, config: Config, inventory: Inventory) -> None:
        self.inventory = inventory
        # A hybrid's norms multiply by 1 + weight. mlx-lm adds the 1 when it converts, and the only
        # sure sign of that is that it also turns the conv's weight from [C, 1, W] to [C, W, 1].
        convs = [x.shape for name, x in inventory.stored.items() if name.endswith("conv1d.weight")]
        self.from_mlx = any(shape[-1:] == (1,) for shape in convs)
        self.add_one = config.hybrid and not self.from_mlx
        if config.hybrid and not any(layer.delta for layer in config.layers):
            raise ValueError(f"{inventory.path}: {config.architecture} needs a recurrent layer")

    def __contains__(self, name: str) -> bool:
        return name in self.inventory

    def take(self, name: str, shape: Shape) -> Tensor:
        if name.endswith("conv1d.weight"):
            stored = (*shape, 1) if self.from_mlx else (shape[0], 1, shape[1])
            return Tensor.of(take_tensor(self.inventory, name, stored).floats().reshape(shape))
        if ".switch_mlp." in name and name not in self:
            return self._experts(name, shape)
        tensor = take_tensor(self.inventory, name, shape)
        if self.add_one and name.endswith("norm.weight") and ".linear_attn." not in name:
            return Tensor.of(tensor.floats() + 1)
        return tensor

    def _experts(self, name: str, shape: Shape) -> Tensor:
        """transformers writes them stacked, or one by one."""
        stacked = name.replace("switch_mlp", "experts").removesuffix(".weight")
        if stacked in self:
            return take_tensor(self.inventory, stacked, shape)
        names = (name.replace("switch_mlp", f"experts.{i}") for i in range(shape[0]))
        experts = [take_tensor(self.inventory, expert, shape[1:]) for expert in names]
        if len({(expert.format, expert.nbytes) for expert in experts}) > 1:
            raise self.inventory.error(stacked, "must have one type for all its experts")
        return Tensor.stack(experts)
