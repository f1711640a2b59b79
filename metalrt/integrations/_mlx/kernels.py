"""Wraps a KERNEL function as an mx.fast.metal_kernel, whose signature MLX writes itself."""

import functools
import hashlib
import re
import struct
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from metalrt._shading import files, kernels, params
from metalrt._shading.kernels import Kernel

# MLX passes an input with fewer elements in the constant address space.
DEVICE_SPACE_ELEMENTS = 8

_CONSTANT_REFERENCE = re.compile(r"\bconstant\b(?=[ \t]*$| \w+ [&*])", re.MULTILINE)
_STANDARD_LIBRARY = "#include <metal_stdlib>\n"

# MLX sets the math mode alone, which leaves Metal's default of fast functions.
_PRECISE = ("exp", "exp2", "log", "log2", "pow", "rsqrt", "sqrt", "tanh")


class Wiring(NamedTuple):
    """How a kernel's pointers meet MLX's arrays."""

    kernel: Kernel
    arrays: tuple[str | None, ...]  # for each pointer: an input's or output's name, or None
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    unplaced: tuple[str, ...]  # the inputs whose alignment is known only when the kernel runs


def _padded(size: int) -> int:
    return size + -size % 8


def launch_data(cautious: bytes, aligned: bytes, offsets: list[int]) -> mx.array:
    """The input `launch`: parameters for any inputs, for aligned ones, and then the offsets."""
    size = _padded(len(cautious))
    data = cautious.ljust(size, b"\0") + aligned.ljust(size, b"\0")
    data += struct.pack(f"<{len(offsets)}q", *offsets)
    return mx.array(np.frombuffer(data.ljust(4 * DEVICE_SPACE_ELEMENTS, b"\0"), np.uint32))


def _header(kernel: Kernel) -> str:
    """The shader, in a namespace, since MLX puts its own helpers before it."""
    shader = files.expanded(kernels.signatures()[kernel.name].file).replace(_STANDARD_LIBRARY, "\n")
    return (
        f"{_STANDARD_LIBRARY}namespace metalrt {{\n"
        + "".join(f"using metal::precise::{name};\n" for name in _PRECISE)
        + _CONSTANT_REFERENCE.sub("const device", shader)  # the parameters arrive as an input
        + '#line 1 "entry point"\n}\n'
        # MLX's `[[kernel]] void ...` comes next.
        + f"[[max_total_threads_per_threadgroup({kernel.threads})]] "
    )


def _body(wiring: Wiring) -> str:
    signature = kernels.instantiated(wiring.kernel)
    size = _padded(params.size_of(signature.params))
    addresses = " | ".join(f"reinterpret_cast<ulong>({name})" for name in wiring.unplaced) or "0"
    lines = [
        "using namespace metalrt;",
        *(f"const {kind} {name} = {attribute};" for kind, name, attribute in kernels.PLACE),
        "const device uchar *launch_bytes = (const device uchar *)launch;",
        f"const device long *offsets = (const device long *)(launch_bytes + {2 * size});",
        f"const uint variant = ({addresses}) % 16 == 0 ? {size} : 0;",
    ]
    pointers = []
    for index, (pointer, array) in enumerate(zip(signature.pointers, wiring.arrays, strict=True)):
        as_bytes = pointer._replace(type="uchar").declared_type()
        address = f"(({as_bytes}){array} + offsets[{index}])" if array else "nullptr"
        lines.append(f"{pointer.declared_type()}arg_{pointer.name} = ")
        lines[-1] += f"({pointer.declared_type()}){address};" if array else f"{address};"
        pointers.append(f"arg_{pointer.name}")
    parameters = f"*(const device {signature.params} *)(launch_bytes + variant)"
    return "".join(f"    {line}\n" for line in lines) + kernels.entry_body(
        wiring.kernel, parameters, pointers
    )


@functools.cache
def custom_kernel(wiring: Wiring, ensure_row_contiguous: bool) -> Any:
    """Its inputs are `launch_data`, then those of the wiring."""
    header, body = _header(wiring.kernel), _body(wiring)
    # MLX keeps one library for each name.
    digest = hashlib.sha256((header + body).encode()).hexdigest()[:12]
    return mx.fast.metal_kernel(
        name=f"metalrt_{wiring.kernel.entry_name}_{digest}",
        input_names=["launch", *wiring.inputs],
        output_names=list(wiring.outputs),
        source=body,
        header=header,
        ensure_row_contiguous=ensure_row_contiguous,
    )
