"""Packs parameter structs, by the definitions in the shaders' params.h."""

import functools
import re
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

from metalrt._shading import files

_SCALARS = {"int16_t": "h", "int32_t": "i", "uint32_t": "I", "int64_t": "q", "float": "f"}
_STRUCT = re.compile(r"struct (\w+) \{(.*?)\};", re.DOTALL)
_FIELD = re.compile(r"(\w+)(?:\[(\d+)\])?")


class _Field(NamedTuple):
    name: str
    type: str
    length: int | None


class _Layout(NamedTuple):
    fields: tuple[_Field, ...]
    packer: struct.Struct
    alignment: int


@functools.cache
def _definitions() -> dict[str, str]:
    text = "".join(
        files.read(name)
        for name in [*files.names("*/params.h"), "common/batch.h", "common/operand.h"]
    )
    return dict(_STRUCT.findall(files.without_comments(text)))


@functools.cache
def _layout(name: str) -> _Layout:
    """Lays a struct out as C does: each field at a multiple of its own alignment."""
    fields, codes, alignment = [], "<", 1
    for declaration in _definitions()[name].split(";")[:-1]:
        kind, declarators = declaration.split(maxsplit=1)
        if kind in _SCALARS:
            code, boundary = _SCALARS[kind], struct.calcsize(_SCALARS[kind])
        else:
            code, boundary = _layout(kind).packer.format[1:], _layout(kind).alignment
        alignment = max(alignment, boundary)
        for field, length in _FIELD.findall(declarators):
            fields.append(_Field(field, kind, int(length) if length else None))
            codes += "x" * (-struct.calcsize(codes) % boundary) + code * int(length or 1)
    codes += "x" * (-struct.calcsize(codes) % alignment)
    return _Layout(tuple(fields), struct.Struct(codes), alignment)


def _flatten(name: str, values: Mapping[str, Any], flat: list[Any]) -> None:
    for field, kind, length in _layout(name).fields:
        value = values[field]
        if kind == "Operand":
            flat += (0,) * 7 if value is None else value.operand_fields()
        elif kind not in _SCALARS:
            for item in (value,) if length is None else value:
                _flatten(kind, item, flat)
        elif length is None:
            flat.append(value)
        else:
            flat += (*value, *(0,) * (length - len(value)))


def size_of(name: str) -> int:
    return _layout(name).packer.size


def pack(name: str, values: Mapping[str, Any]) -> bytes:
    """The bytes of struct `name`. `values` must hold every field, and may hold more.

    An Operand takes a Tensor or None, another struct a mapping, and an array a sequence, which is
    padded with zeros. Raises struct.error or OverflowError if a number does not fit its field.
    """
    flat: list[Any] = []
    _flatten(name, values, flat)
    return _layout(name).packer.pack(*flat)
