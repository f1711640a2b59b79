"""Turns Metal source into CUDA C++: the prelude, the translated code, and an entry per kernel."""

import functools
import os
import re

from metalrt._shading import files
from metalrt._shading.cuda.frontend import (
    POSITIONS,
    BufferArgument,
    Entry,
    PositionArgument,
    translate,
)
from metalrt._shading.cuda.swizzles import rewrite_swizzles

_PRELUDE = ("scalars.h", "vectors.h", "math.h", "threads.h")

# The shipped shaders, which all include this file, launch one-dimensional groups of whole warps.
_SHIPPED = '#line 1 "common/common.h"'

_FLOAT_LITERAL = re.compile(
    r"(?<![\w.])((?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+)(|[hH]|bf|BF)(?![\w.])"
)
_LITERAL_FORMS = {"": "{}f", "h": "half({}f)", "bf": "bfloat({}f)"}

_SHIPPED_POSITIONS = POSITIONS | {
    "thread_index_in_threadgroup": "threadIdx.x",
    "thread_index_in_simdgroup": "threadIdx.x % 32",
    # The shuffle shows the compiler that branches on this value keep a warp together.
    "simdgroup_index_in_threadgroup": "metal::simd_broadcast(threadIdx.x / 32, 0) % 32",
}


@functools.cache
def prelude() -> str:
    parts = []
    for name in _PRELUDE:
        with open(os.path.join(os.path.dirname(__file__), name), encoding="ascii") as file:
            parts.append(f'#line 1 "{name}"\n{file.read()}')
    return "".join(parts)


def _with_float_literals(code: str) -> str:
    """In Metal 0.5 is a float, and 0.5h a half."""
    return _FLOAT_LITERAL.sub(lambda m: _LITERAL_FORMS[m[2].lower()].format(m[1]), code)


def _by_value(argument: BufferArgument) -> bool:
    return argument.reference and argument.space == "constant"


def _parameter(slot: int, argument: BufferArgument | None) -> str:
    if argument is None:
        return "const void *"
    if _by_value(argument):
        return f"const __grid_constant__ detail::by_value<{argument.element}> slot{slot}"
    if argument.written:
        return f"{argument.element} *slot{slot}"
    return f"const {argument.element} *__restrict__ slot{slot}"


def _argument(argument: BufferArgument | PositionArgument, positions: dict[str, str]) -> str:
    if isinstance(argument, PositionArgument):
        return argument.value(*(positions[argument.attribute].replace("@", axis) for axis in "xyz"))
    if _by_value(argument):
        return f"slot{argument.slot}.get()"
    return f"{'*' if argument.reference else ''}slot{argument.slot}"


def _entry_point(entry: Entry, positions: dict[str, str]) -> str:
    """One parameter for each buffer slot up to the last, as the bridge expects."""
    slots = {argument.slot: argument for argument in entry.buffers}
    parameters = ", ".join(_parameter(i, slots.get(i)) for i in range(max(slots, default=-1) + 1))
    arguments = ", ".join(_argument(argument, positions) for argument in entry.arguments)
    bounds = f"__launch_bounds__({entry.max_threads}) " if entry.max_threads else ""
    return (
        f'extern "C" __global__ void {bounds}{entry.name}({parameters}) {{\n'
        f"    ::msl::{entry.name}({arguments});\n"
        "}\n"
    )


def cuda_source(msl_source: str) -> str:
    """A whole program for NVRTC. Raises CompileError for what is outside the subset."""
    code, entries = translate(msl_source)
    code, swizzles = rewrite_swizzles(_with_float_literals(files.without_comments(code)))
    shipped = _SHIPPED in msl_source
    positions = _SHIPPED_POSITIONS if shipped else POSITIONS
    return (
        f"#define MSL_WHOLE_SIMD_GROUPS {int(shipped)}\n"
        f"#define MSL_SWIZZLES {swizzles}\n{prelude()}"
        f'namespace msl {{\n#line 1 "shader"\n{code}\n'
        '#line 1 "CUDA entry points"\nnamespace entry_points {\n'
        + "".join(_entry_point(entry, positions) for entry in entries)
        + "}\n}\n"
    )
