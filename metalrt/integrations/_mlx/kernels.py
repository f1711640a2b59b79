"""Wraps KERNEL functions as an mx.fast.metal_kernel, whose signature MLX writes itself."""

import functools
import hashlib
import re
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, cast

import mlx.core as mx
import numpy as np

from metalrt._shading import files, kernels, params
from metalrt._shading.kernels import Kernel

# MLX passes an input with fewer elements in the constant address space.
DEVICE_SPACE_ELEMENTS = 8

_CONSTANT_REFERENCE = re.compile(r"\bconstant\b(?=[ \t]*$| \w+ [&*])", re.MULTILINE)
_MACRO = re.compile(r"^#define ([A-Z]\w*)", re.MULTILINE)
_STANDARD_LIBRARY = "#include <metal_stdlib>\n"
_MEMORY = "template <int A, int B = 0> struct Memory { uint4 units[A > B ? A : B]; };\n"

# MLX sets the math mode alone, which leaves Metal's default of fast functions. Those are less
# exact, and undefined for NaN.
_PRECISE = ("exp", "exp2", "fmax", "fmin", "log", "log2", "pow", "rsqrt", "sqrt", "tanh")


class Variant(NamedTuple):
    kernel: Kernel
    arrays: tuple[str | None, ...]  # for each pointer: an input's or output's name, or None


class Wiring(NamedTuple):
    """How kernels meet MLX's arrays. Of two variants, the first runs if `tested` are aligned.

    The grid is the first's, with as many more layers as the second needs.
    """

    variants: tuple[Variant, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    tested: tuple[str, ...]


def launch_data(records: Iterable[tuple[Sequence[int], Sequence[int], bytes]]) -> mx.array:
    """The input `launch`: for aligned inputs and then for any, the grid, offsets and parameters."""
    data = b"".join(
        struct.pack(f"<{3 + len(offsets)}q", *groups, *offsets) + packed + bytes(-len(packed) % 8)
        for groups, offsets, packed in records
    )
    return mx.array(np.frombuffer(data, np.uint32))


def _namespace(name: str, variant: Variant) -> str:
    """A shader, apart from another and from MLX's own helpers, and a function that runs it."""
    kernel, signature = variant.kernel, kernels.instantiated(variant.kernel)
    shader = files.expanded(signature.file).replace(_STANDARD_LIBRARY, "\n")
    declared = ["const device long *record", "threadgroup uint4 *memory"]
    declared += [f"{kind} {name}" for kind, name, _ in kernels.PLACE]
    arguments = [f"*(const device {signature.params} *)(record + {3 + len(variant.arrays)})"]
    for index, (pointer, array) in enumerate(zip(signature.pointers, variant.arrays, strict=True)):
        if array:
            declared.append(f"{pointer._replace(type='uchar').declared_type()}arg{index}")
        address = f"({pointer.declared_type()})(arg{index} + record[{3 + index}])"
        arguments.append(address if array else "nullptr")
    if signature.shared:
        arguments.append(f"*(threadgroup {signature.shared} *)memory")
    undefined = "".join(f"#undef {macro}\n" for macro in dict.fromkeys(_MACRO.findall(shader)))
    return f"""namespace {name} {{
{"".join(f"using metal::precise::{function}; " for function in _PRECISE)}
{_CONSTANT_REFERENCE.sub("const device", shader)}#line 1 "{name}"
enum {{ memory_units = (sizeof({signature.shared or "uint"}) + 15) / 16 }};
inline void run({", ".join(declared)}) {{
{kernels.entry_body(kernel, arguments)}}}
}}
{undefined}"""


def _run(name: str, variant: Variant) -> str:
    signature = kernels.signatures()[variant.kernel.name]
    memory = "memory.units" if signature.shared else "nullptr"
    arguments = ["record", memory, *(at for _, at, _ in kernels.PLACE)]
    for pointer, array in zip(signature.pointers, variant.arrays, strict=True):
        if array:
            arguments.append(f"({pointer._replace(type='uchar').declared_type()}){array}")
    return f"metalrt::{name}::run({', '.join(arguments)});"


def _body(variants: dict[str, Variant], tested: tuple[str, ...]) -> str:
    signatures = [kernels.signatures()[variant.kernel.name] for variant in variants.values()]
    record = 3 + len(signatures[0].pointers) + (params.size_of(signatures[0].params) + 7) // 8
    addresses = " | ".join(f"reinterpret_cast<ulong>({name})" for name in tested) or "0"
    first, *second = (_run(*item) for item in variants.items())
    units = ", ".join(f"metalrt::{name}::memory_units" for name in variants)
    lines = [
        *(f"{kind} {name} = {attribute};" for kind, name, attribute in kernels.PLACE),
        *[f"threadgroup metalrt::Memory<{units}> memory;"] * any(s.shared for s in signatures),
        f"const bool aligned = ({addresses}) % 16 == 0;",
        "const device long *grid = (const device long *)launch, *record = grid;",
        f"record += aligned ? 0 : {record};",
    ]
    if second:
        lines += [
            "if (!aligned) {",
            "    const long index = (at_group.z * grid[1] + at_group.y) * grid[0] + at_group.x;",
            "    const long row = index / record[0];",
            "    at_group = uint3(uint(index % record[0]), uint(row % record[1]),",
            "                     uint(row / record[1]));",
            "}",
            "if (at_group.z >= record[2])",
            "    return;",
            f"if (!aligned)\n        {second[0]}",
            "else",
        ]
    return "".join(f"    {line}\n" for line in (*lines, first))


@functools.cache
def custom_kernel(wiring: Wiring, ensure_row_contiguous: bool) -> Callable[..., list[mx.array]]:
    """Its inputs are `launch_data`, then those of the wiring."""
    variants = dict(zip(("aligned", "general"), wiring.variants, strict=False))
    kernel, body = wiring.variants[0].kernel, _body(variants, wiring.tested)
    namespaces = "".join(_namespace(*item) for item in variants.items())
    # MLX's `[[kernel]] void ...` comes next.
    header = (
        f'{_STANDARD_LIBRARY}namespace metalrt {{\n{namespaces}#line 1 "entry point"\n{_MEMORY}}}\n'
        f"[[max_total_threads_per_threadgroup({kernel.thread_limit})]] "
    )
    # MLX keeps one library for each name.
    digest = hashlib.sha256((header + body).encode()).hexdigest()[:12]
    made = mx.fast.metal_kernel(
        name=f"metalrt_{kernel.entry_name}_{digest}",
        input_names=["launch", *wiring.inputs],
        output_names=list(wiring.outputs),
        source=body,
        header=header,
        ensure_row_contiguous=ensure_row_contiguous,
    )
    return cast(Callable[..., list[mx.array]], made)
