"""Finds a checkpoint's files, on the disk or on the hub."""

import json
import os
import re
from pathlib import Path

from metalrt.models._extra import models_extra

Source = str | os.PathLike[str]

_HUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::(.+\.gguf))?")
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_LFS_POINTER = b"version https://git-lfs"


def locate(source: Source, *, tensors: bool = True) -> Path:
    """A folder, or a GGUF file. A name on the hub is downloaded, with safetensors if `tensors`."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source must be a path or a name on the hub, got {source!r}")
    # Links stay unresolved: in the hub's cache only they have the names of a file's neighbours.
    path = Path(source).expanduser()
    if source and path.exists():
        if path.is_file() and path.suffix in (".safetensors", ".json"):
            raise ValueError(f"{path}: this is one file of a checkpoint; give its folder")
        return path
    name = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if not name or name[1].endswith(".gguf"):
        raise FileNotFoundError(
            f"{source}: no such file or folder, and not of the form owner/name or "
            "owner/name:file.gguf"
        )
    return _download(name[1], name[2], tensors)


def _download(repository: str, file: str | None, tensors: bool) -> Path:
    with models_extra():
        import huggingface_hub as hub
        from huggingface_hub.utils.tqdm import tqdm

    class SlowProgress(tqdm):
        """Stays unseen for a second, so that a cached checkpoint loads in silence."""

        def __init__(self, *arguments: object, **options: object) -> None:
            super().__init__(*arguments, **options | {"delay": 1})  # type: ignore[no-untyped-call]

        def display(self, *arguments: object, **options: object) -> bool:
            return self.format_dict["elapsed"] > 1 and bool(super().display(*arguments, **options))

    parts = split_parts(file) if file else []
    try:
        if file:
            paths = [hub.hf_hub_download(repository, x) for x in (parts if tensors else [file])]
            return Path(paths[0])
        folder = hub.snapshot_download(
            repository,
            allow_patterns=["*.json", "*.jinja", *(["*.safetensors"] if tensors else [])],
            ignore_patterns=["*/*.json", "*/*.safetensors", "consolidated*"],
            tqdm_class=SlowProgress,
        )
        return Path(folder)
    except Exception as error:  # the client also lets its HTTP library's errors through
        cause = " ".join(str(error.__cause__ or error).split())
        raise OSError(
            f"{repository}: no such folder, and the download from the hub failed: {cause}"
        ) from error


def split_parts(name: str) -> list[str]:
    """The names of all the files of a split GGUF, given the first. Any other name stands alone."""
    part = _PART.fullmatch(name)
    if not part or not int(part[3]):
        return [name]
    names = [f"{part[1]}-{i:05}-of-{part[3]}.gguf" for i in range(1, int(part[3]) + 1)]
    if name != names[0]:
        raise ValueError(f"{name}: this is one file of a split set; give the first, {names[0]}")
    return names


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
