"""Reads the header of a GGUF file, of version 2 or 3. No count in it is trusted."""

import os
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple, NoReturn

from metalrt.models._source import refuse_pointer

Value = bool | int | float | str | list[bool] | list[int] | list[float] | list[str]

# These keep a damaged count in a large file from asking for gigabytes. The largest vocabularies
# have 300,000 tokens, and make a header of 15 MB.
_MAX_HEADER = 1 << 28
_MAX_ITEMS = 1 << 22
_MAX_ENTRIES = 1 << 16
_MAX_NAME = 256
_MAX_AXES = 4
_READ_AHEAD = 1 << 20

_STRING, _ARRAY = 8, 9
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


class Entry(NamedTuple):
    """A tensor: its shape in NumPy's order, ggml's number for its type, and where its data is."""

    shape: tuple[int, ...]
    type: int
    offset: int


class Header(NamedTuple):
    """An array in `metadata` is a list. The offsets of `tensors` count from the file's start."""

    path: Path
    metadata: dict[str, Value]
    tensors: dict[str, Entry]
    alignment: int


class _Reader:
    """It reads and does not map, since a mapped file that is cut short kills the process."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self.file, self.data, self.at = path, file, bytearray(), 0

    def refuse(self, cause: str) -> NoReturn:
        raise ValueError(f"{self.path}: damaged GGUF header: {cause}")

    def advance(self, size: int) -> int:
        start, self.at = self.at, self.at + size
        if self.at > len(self.data):
            self.reach(self.at)
        return start

    def reach(self, end: int) -> int:
        """Reads at least as far as `end`, and returns how far."""
        size = os.fstat(self.file.fileno()).st_size
        if _MAX_HEADER < end <= size:
            self.refuse(f"it claims more than {_MAX_HEADER} bytes")
        if end <= size:
            self.data += self.file.read(end - len(self.data) + _READ_AHEAD)
        if len(self.data) < end:
            raise ValueError(f"{self.path}: truncated or damaged: it ends inside its GGUF header")
        return len(self.data)

    def integer(self, code: str) -> int:
        return int(
            struct.unpack_from("<" + code, self.data, self.advance(struct.calcsize(code)))[0]
        )

    def count(self, code: str, limit: int, what: str) -> int:
        count = self.integer(code)
        if count > limit:
            self.refuse(f"{count} {what}")
        return count

    def strings(self, count: int) -> list[str]:
        # A vocabulary and its merges are half a million strings, so this loop calls no method.
        data, at, end, length = self.data, self.at, len(self.data), struct.Struct("<Q").unpack_from
        strings = []
        for _ in range(count):
            if (start := at + 8) > end:
                end = self.reach(start)
            if (at := start + length(data, at)[0]) > end:
                end = self.reach(at)
            strings.append(data[start:at].decode(errors="replace"))
        self.at = at
        return strings

    def items(self, key: str, kind: int, count: int) -> list[str] | list[int] | list[float]:
        if kind == _STRING:
            return self.strings(count)
        if kind not in _NUMBERS:
            self.refuse(f"{key} has a value of type {kind}")
        layout = struct.Struct(f"<{count}{_NUMBERS[kind]}")
        return list(layout.unpack_from(self.data, self.advance(layout.size)))

    def value(self, key: str) -> Value:
        kind = self.integer("I")
        if kind != _ARRAY:
            return self.items(key, kind, 1)[0]
        kind = self.integer("I")
        return self.items(key, kind, self.count("Q", _MAX_ITEMS, f"items in {key}"))

    def entry(self, name: str) -> Entry:
        axes = self.count("I", _MAX_AXES, f"axes in {name}")
        shape = [self.integer("Q") for _ in range(axes)]
        return Entry(tuple(reversed(shape)), self.integer("I"), self.integer("Q"))

    def new_name(self, taken: dict[str, Value] | dict[str, Entry]) -> str:
        (name,) = self.strings(1)
        if len(name) > _MAX_NAME or not name.isprintable():
            self.refuse(f"{name!r:.80} is not a name")
        if name in taken:
            self.refuse(f"{name} occurs twice")
        return name

    def header(self) -> Header:
        self.advance(4)
        version = self.integer("I")
        if version not in (2, 3):
            found = "big-endian" if version in (2 << 24, 3 << 24) else f"version {version}"
            raise ValueError(f"{self.path}: GGUF must be little-endian version 2 or 3, got {found}")
        tensor_count = self.count("Q", _MAX_ENTRIES, "tensors")
        metadata: dict[str, Value] = {}
        for _ in range(self.count("Q", _MAX_ENTRIES, "keys")):
            key = self.new_name(metadata)
            metadata[key] = self.value(key)
        tensors: dict[str, Entry] = {}
        for _ in range(tensor_count):
            name = self.new_name(tensors)
            tensors[name] = self.entry(name)

        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1 or alignment & (alignment - 1):
            self.refuse(f"general.alignment must be a power of two, got {alignment!r:.80}")
        start = self.at + -self.at % alignment
        for name, entry in tensors.items():
            if entry.offset % alignment:
                self.refuse(f"the offset of {name} is not a multiple of {alignment}")
            tensors[name] = entry._replace(offset=start + entry.offset)
        return Header(self.path, metadata, tensors, alignment)


def read_header(path: Path) -> Header:
    """The header of one file. The tensors' data is neither read nor needed."""
    refuse_pointer(path)
    with open(path, "rb") as file:
        if (magic := file.read(4)) != b"GGUF":
            raise ValueError(f"{path}: not a GGUF file: it starts with {magic!r}")
        file.seek(0)
        return _Reader(path, file).header()
