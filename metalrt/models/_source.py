"""Finds a checkpoint's files, on the disk or on the hub."""

import json
import os
from pathlib import Path

from metalrt.models import _hub

Source = str | os.PathLike[str]

# Where converters put a multi-token prediction head that the weights' own files lack.
HEAD_FILES = (
    "mtp.safetensors",
    "model-mtp.safetensors",
    "mtp/weights.safetensors",
    "optiq/mtp.safetensors",
)
_LFS_POINTER = b"version https://git-lfs"


def locate(source: Source, *, tensors: bool = True) -> Path:
    """A folder, or a GGUF file. A name on the hub is downloaded, with safetensors if `tensors`."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a path or a name on the hub, got {source!r}")
    # Links stay unresolved: in the hub's cache only they have the names of a file's neighbours.
    path = Path(os.path.expanduser(source))
    if source and path.exists():
        if path.is_file() and path.suffix in (".safetensors", ".json"):
            raise ValueError(f"{path}: this is one file of a checkpoint; give its folder")
        return path
    name = _hub.NAME.fullmatch(source) if isinstance(source, str) else None
    if not name or name["repository"].endswith(".gguf"):
        raise FileNotFoundError(
            f"{source}: no such file or folder, and not of the form owner/name, owner/name:Q4_K_M "
            "or owner/name:file.gguf"
        )
    return _hub.download(name, tensors, HEAD_FILES)


def refuse_pointer(path: Path, data: bytes | None = None) -> None:
    """A clone made without Git LFS has a few lines of text in place of each large file."""
    if data is None:
        with open(path, "rb") as file:
            data = file.read(len(_LFS_POINTER))
    if data.startswith(_LFS_POINTER):
        raise ValueError(f"{path}: this is a Git LFS pointer, not the file; run `git lfs pull`")


def read_json(path: Path, data: bytes | None = None) -> dict[str, object]:
    """The object in a JSON file, whose `data` may have been read before."""
    refuse_pointer(path, data := path.read_bytes() if data is None else data)
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: damaged JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path}: expected a JSON object, got a {type(value).__name__}")
    return value
