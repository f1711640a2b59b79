"""Packs parameter structs, by their definitions in the shaders' headers."""

import functools
import re
import struct
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

from metalrt._shading import files

SCALARS = {"int16_t": "h", "int32_t": "i", "uint32_t": "I", "int64_t": "q", "float": "f"}
ARRAYS = ("Operand", "ArrayStep")
_CODES = SCALARS | {"ArrayStep": "i"}
_STRUCT = re.compile(r"struct (\w+) \{(.*?)\};", re.DOTALL)
_FIELD = re.compile(r"(\w+)(?:\[(\d+)\])?")


class Field(NamedTuple):
    name: str  # in Python, where an ArrayStep is named after its array
    type: str
    length: int | None


class Definition(NamedTuple):
    file: str
    fields: tuple[Field, ...]


def _fields(body: str) -> Iterator[Field]:
    for declaration in body.split(";")[:-1]:
        kind, declarators = declaration.split(maxsplit=1)
        for name, length in _FIELD.findall(declarators):
            name = name.removesuffix("_step") if kind == "ArrayStep" else name
            yield Field(name, kind, int(length) if length else None)


@functools.cache
def definitions() -> dict[str, Definition]:
    found: dict[str, Definition] = {}
    for file in ("common/operand.h", "common/batch.h", *files.names("*/params*.h")):
        for name, body in _STRUCT.findall(files.without_comments(files.read(file))):
            if name in found:
                raise ValueError(f"{found[name].file} and {file} both define struct {name}")
            found[name] = Definition(file, tuple(_fields(body)))
    return found


@functools.cache
def array_getters(name: str) -> dict[str, Callable[[object], Any]]:
    """What finds each array in a struct. Of one name, the outermost and then the first wins."""
    found: dict[str, Callable[[object], Any]] = {}
    queue = [("", name)]
    for path, inner in queue:
        for member, kind, length in definitions()[inner].fields:
            if kind in ARRAYS and length is None:
                found.setdefault(member, attrgetter(path + member))
            elif kind not in SCALARS and length is None:
                queue.append((f"{path}{member}.", kind))
    return found


@functools.cache
def _packer(name: str) -> tuple[struct.Struct, int]:
    """Lays a struct out as C does, each field at a multiple of its alignment, and gives its own."""
    codes, alignment = "<", 1
    for _, kind, length in definitions()[name].fields:
        if kind in _CODES:
            code, boundary = _CODES[kind], struct.calcsize(_CODES[kind])
        else:
            code, boundary = _packer(kind)[0].format[1:], _packer(kind)[1]
        alignment = max(alignment, boundary)
        codes += "x" * (-struct.calcsize(codes) % boundary) + code * (length or 1)
    return struct.Struct(codes + "x" * (-struct.calcsize(codes) % alignment)), alignment


def _flatten(name: str, values: object, flat: list[float]) -> None:
    for field, kind, length in definitions()[name].fields:
        value = getattr(values, field)
        if length is None and kind in SCALARS:
            flat.append(value)
        elif kind in SCALARS:
            flat += (*value, *(0,) * ((length or 0) - len(value)))
        elif kind == "Operand":
            flat += (0,) * 7 if value is None else value.operand_fields()
        elif kind == "ArrayStep":
            flat.append(-1 if value is None else value.strides[0])
        else:
            for item in (value,) if length is None else value:
                _flatten(kind, item, flat)


def size_of(name: str) -> int:
    return _packer(name)[0].size


def pack(values: object) -> bytes:
    """The bytes of one of the structs in a family's kernels.py. Numbers are padded with zeros.

    Raises struct.error or OverflowError if a number does not fit its field.
    """
    flat: list[float] = []
    _flatten(type(values).__name__, values, flat)
    return _packer(type(values).__name__)[0].pack(*flat)
