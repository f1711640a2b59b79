"""Folders of safetensors, as transformers and mlx-lm write them."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from metalrt.models._checkpoints.architecture import Architecture, Checkpoint
from metalrt.models._checkpoints.defaults import sampling_defaults
from metalrt.models._checkpoints.settings import Settings
from metalrt.models._checkpoints.tensors import (
    FLOATS,
    SPLIT_MXFP4,
    File,
    Inventory,
    Shape,
    Stored,
    Tensor,
    stacked_experts,
)
from metalrt.models._extra import models_extra
from metalrt.models._source import read_json, refuse_pointer

_PREFIX = re.compile(r"^(model\.|language_model\.)+")
# Text needs no other modality, no head for multi-token prediction, and no stored table of RoPE.
_SPARE = re.compile(
    r"(visual|(vision|audio)_(tower|model|embedder)|embed_(vision|audio)|multi_modal_projector|mtp)\."
    r"|(.*\.)?rotary_emb\w*\.\w+$"
)
_FOR_GGUF = "For GGUF, give the file itself: its path, or owner/name:Q4_K_M on the hub"
_MLX_BITS, _MLX_GROUPS = (2, 3, 4, 5, 6, 8), (32, 64, 128)
_TIED = "tie_word_embeddings"


def read_settings(folder: Path) -> Settings:
    """The folder's config.json, unless its weights are in a form that cannot be read."""
    path = folder / "config.json"
    if (folder / "adapter_config.json").exists():  # transformers would apply it
        raise ValueError(
            f"{folder}: it holds an adapter (adapter_config.json). Merge that into the weights "
            "first, with PEFT's merge_and_unload() or with mlx_lm.fuse"
        )
    if not path.exists():
        raise ValueError(f"{folder}: there is no config.json. {_FOR_GGUF}")
    settings = Settings(path, read_json(path))
    for key in ("quantization", "quantization_config"):
        quantization = settings.section(key)
        quantization.choice("quant_method", None, "mxfp4")  # not GPTQ, AWQ, FP8 and their like
        quantization.choice("mode", "affine", "mxfp4")
    return settings


def text_model(top: Settings, known: Sequence[Architecture]) -> tuple[Architecture, Settings]:
    """The architecture that a config.json names, and the settings of its text model."""
    by_name = {name: architecture for architecture in known for name in architecture.model_types}
    name = str(top.get("model_type")).removesuffix("_text")
    if name not in by_name:
        own = "one that you give to load as `architecture`"
        top.refuse("model_type", f"be {own}, or a known architecture ({', '.join(by_name)})")
    if "dflash_config" in top:
        raise ValueError(f"{top.path}: this is a draft model; give it as the draft of its target")
    text = top
    if "text_config" in top:
        top.check_unread()
        text = top.section("text_config")
        if str(text.get("model_type", name)).removesuffix("_text") not in by_name[name].model_types:
            text.refuse("model_type", f"be a known text model of {name}")
        if top.choice(_TIED, None, False, True) or (_TIED in top and _TIED not in text):
            text.values[_TIED] = top.get(_TIED)
    text.values["model_type"] = name
    return by_name[name], text


def read_folder(folder: Path, known: Sequence[Architecture]) -> Checkpoint:
    top = read_settings(folder)
    (architecture, config), tensors = text_model(top, known), Safetensors(folder)
    if config.choice(_TIED, None, False, True) is not False and tensors.drop_tied_head():
        config.values[_TIED] = True

    path = folder / "generation_config.json"
    generation = Settings(path, read_json(path) if path.exists() else {})
    stops = [x for part in (top, config, generation) for x in part.items("eos_token_id", int)]
    stops = [x for x in stops if not isinstance(x, bool)]
    sampling = sampling_defaults(generation)
    return Checkpoint(architecture, config, tensors, frozenset(stops), sampling, folder)


class Safetensors:
    """A `Container`. It leaves out the prefixes that differ between writers."""

    kind: Literal["safetensors", "gguf", "random"] = "safetensors"

    def __init__(self, folder: Path, files: Sequence[Path] = ()) -> None:
        self.path, self._inventory = folder, Inventory(folder, _SPARE.match)
        self.check_untaken = self._inventory.check_untaken
        for path in files or _shards(folder):
            for name, stored in _read_shard(path):
                self._inventory.add(_PREFIX.sub("", name), stored)

    def drop_tied_head(self) -> bool:
        """Leaves one table where a tied model stored its head twice, or only as the head.

        A head that differs stays, since transformers then uses it.
        """
        stored, moved = self._inventory.stored, dict[str, Stored]()
        for name in (name for name in stored if name.startswith("lm_head.")):
            moved[name.replace("lm_head", "embed_tokens")] = stored[name]
        if not moved or not all(_equal(x, stored.get(name, x)) for name, x in moved.items()):
            return False
        for name in moved:
            stored[name] = stored.pop(name.replace("embed_tokens", "lm_head"))
        return True

    def _name(self, name: str) -> str:
        """mlx-lm has its own names for stacked experts, and a bare parameter has no suffix."""
        bare = name.removesuffix(".weight").replace(".bias", "_bias")
        stacked = (name.replace(".experts.", x) for x in (".switch_mlp.", ".experts.switch_glu."))
        return next((x for x in (name, *stacked, bare) if x in self._inventory), name)

    def shape(self, name: str) -> Shape | None:
        return self._inventory.shape(self._name(name))

    def error(self, name: str, cause: str) -> ValueError:
        return self._inventory.error(self._name(name), cause)

    def take(self, name: str, shape: Shape, types: Sequence[str] = ()) -> Tensor:
        """Floats, or MLX's quantised form. The config can be wrong about that; shapes cannot."""
        inventory, name = self._inventory, self._name(name)
        module = name.removesuffix(".weight")
        if f"{module}_blocks" in inventory:
            return self._mxfp4(f"{module}_blocks", f"{module}_scales", shape)
        if name not in inventory and ".experts." in name and len(shape) == 3:
            return stacked_experts(self, name, shape)
        if f"{module}.scales" not in inventory:
            return inventory.take(name, shape, types or list(FLOATS))
        data, scales = inventory.peek(name), inventory.peek(f"{module}.scales")
        if scales.type == "U8":
            return self._mxfp4(name, f"{module}.scales", shape)
        *outer, width = shape
        bits = next((n for n in _MLX_BITS if data.shape == (*outer, width * n / 32)), None)
        if not bits or scales.shape not in [(*outer, width / group) for group in _MLX_GROUPS]:
            raise self.error(
                name,
                f"must hold {list(shape)} weights of {_MLX_BITS} bits in groups of {_MLX_GROUPS}, "
                f"got {list(data.shape)} words and {list(scales.shape)} scales",
            )
        planes = [
            inventory.take(name, data.shape, ["U32"]),
            inventory.take(f"{module}.scales", scales.shape, list(FLOATS)),
            inventory.take(f"{module}.biases", scales.shape, [scales.type]),
        ]
        return Tensor(shape, f"MLX{bits}", lambda part: [x.read(part)[0] for x in planes])

    def _mxfp4(self, codes: str, scales: str, shape: Shape) -> Tensor:
        """transformers has 16 bytes for each block, and MLX has words."""
        *outer, width = shape
        blocks, in_words = (*outer, width // 32), self._inventory.peek(codes).type == "U32"
        stored = (*outer, width // 8) if in_words else (*blocks, 16)
        if width % 32 or (self.shape(codes), self.shape(scales)) != (stored, blocks):
            raise self.error(codes, f"must hold {list(shape)} weights in MXFP4, not nvfp4 or mxfp8")
        data = self._inventory.take(codes, stored, ["U32", "U8"])
        exponents = self._inventory.take(scales, blocks, ["U8"])

        def read(part: slice) -> list[np.ndarray]:
            rows = data.read(part)[0].view(np.uint8)
            return [rows.reshape(len(rows), *outer[1:], width // 2), *exponents.read(part)]

        return Tensor(shape, SPLIT_MXFP4, read)


def _shards(folder: Path) -> list[Path]:
    present = {path.name for path in folder.glob("model*.safetensors") if path.exists()}
    index = folder / "model.safetensors.index.json"
    if "model.safetensors" in present:
        return [folder / "model.safetensors"]
    if index.exists():
        weight_map = Settings(index, read_json(index)).section("weight_map").values
        named = set()
        for tensor, name in ((tensor, str(name)) for tensor, name in weight_map.items()):
            if name.startswith("/") or ".." in name.split("/"):
                raise ValueError(f"{index}: it points outside its folder, to {name}")
            # A download leaves out the subfolders, where some writers put the vision.
            if not _SPARE.match(_PREFIX.sub("", tensor)) or (folder / name).is_file():
                named.add(name)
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
    file = File(path)
    # The library checks the header against the file. It gives only whole tensors, so we read ours.
    try:
        safetensors.safe_open(path, "numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise ValueError(f"{path}: truncated or damaged safetensors file: {error}") from None
    size = int.from_bytes(file.read(0, 8).tobytes(), "little")
    for name, entry in json.loads(file.read(8, size).tobytes()).items():
        if name != "__metadata__":
            (first, last), shape = entry["data_offsets"], tuple(entry["shape"])
            yield name, Stored(file, shape, entry["dtype"], 8 + size + first, last - first)


def _equal(first: Stored, second: Stored) -> bool:
    if (first.shape, first.type) != (second.shape, second.type):
        return False
    step = 1 << 20
    spans = ((at, min(step, first.nbytes - at)) for at in range(0, first.nbytes, step))
    return first is second or all(
        np.array_equal(
            first.file.read(first.start + at, count), second.file.read(second.start + at, count)
        )
        for at, count in spans
    )
