"""Finds the KERNEL functions in the shaders, and writes entry points that call them."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from metalrt._shading import files, params

_KERNEL = re.compile(r"(?:template <([^>]*)>\s*)?KERNEL void\s+(\w+)\(([^)]*)\)")
_PARAMS = re.compile(r"constant (\w+) &\w+")
_POINTER = re.compile(r"(const )?device (\w+) \*(\w+)")
_SHARED = re.compile(r"threadgroup (\w+(?:<[^&]*>)?) &\w+")

# The entry point's arguments from which a Place is made: type, name and attribute.
PLACE = (
    ("uint3", "at_group", "threadgroup_position_in_grid"),
    ("uint", "at_index", "thread_index_in_threadgroup"),
    ("uint", "at_lane", "thread_index_in_simdgroup"),
    ("uint", "at_simd", "simdgroup_index_in_threadgroup"),
)


class Pointer(NamedTuple):
    name: str
    type: str
    written: bool

    def declared_type(self) -> str:
        return f"{'' if self.written else 'const '}device {self.type} *"


class Signature(NamedTuple):
    """A KERNEL function as it is declared."""

    file: str
    template: dict[str, str]  # each parameter's kind
    params: str
    pointers: tuple[Pointer, ...]
    shared: str | None


class Kernel(NamedTuple):
    """One instantiation of a KERNEL function, or with no threads, a CPU kernel."""

    name: str
    template: tuple[str, ...] = ()
    threads: int = 0

    def __str__(self) -> str:
        return f"{self.name}<{', '.join(self.template)}>" if self.template else self.name

    @property
    def thread_limit(self) -> int:
        """On Metal, where a limit of 32 has been miscompiled (KhronosGroup/MoltenVK#2711)."""
        return max(self.threads, 64)

    @property
    def entry_name(self) -> str:
        return re.sub(r"\W", "_", "_".join((self.name, *self.template, f"t{self.threads}")))


@functools.cache
def signatures() -> dict[str, Signature]:
    """Every KERNEL function of the shipped shaders, by name."""
    found: dict[str, Signature] = {}
    for file in files.names("*/*.metal"):
        for template, name, text in _KERNEL.findall(files.without_comments(files.read(file))):
            arguments = " ".join(text.split())
            shared = _SHARED.search(arguments)
            if name in found:
                raise ValueError(f"{found[name].file} and {file} both define kernel {name}")
            found[name] = Signature(
                file,
                {item.split()[-1]: item.split()[0] for item in template.split(",") if item},
                _PARAMS.findall(arguments)[0],
                tuple(Pointer(n, t, not const) for const, t, n in _POINTER.findall(arguments)),
                shared[1] if shared else None,
            )
    return found


def instantiated(kernel: Kernel) -> Signature:
    """The kernel's signature, with its template arguments put in."""
    signature = signatures()[kernel.name]
    values = dict(zip(signature.template, kernel.template, strict=True))

    def fill(text: str) -> str:
        return re.sub(r"\w+", lambda word: values.get(word[0], word[0]), text)

    return signature._replace(
        pointers=tuple(p._replace(type=fill(p.type)) for p in signature.pointers),
        shared=signature.shared and fill(signature.shared),
    )


def entry_body(kernel: Kernel, arguments: Sequence[str]) -> str:
    """The statements that run a kernel on all its arguments but the Place, made from PLACE."""
    struct = signatures()[kernel.name].params
    size, place = params.size_of(struct), ", ".join(name for _, name, _ in PLACE)
    return (
        f'    static_assert(sizeof({struct}) == {size}, "the host packs another layout");\n'
        f"    const Place at_place = {{{place}, {kernel.threads}u}};\n"
        f"    {kernel}({', '.join(arguments)}, at_place);\n"
    )


def metal_source(kernel: Kernel, kind: str = "metal") -> str:
    """A whole Metal library, whose one function `kernel.entry_name` runs the kernel.

    Buffer 0 is the parameter struct, and the kernel's pointers follow in their order. `kind` is
    that of the device which will build it.
    """
    # Told 64, ptxas would aim at half the registers, and make a lone SIMD group wait for its loads
    # one by one.
    limit = kernel.threads if kind == "cuda" else kernel.thread_limit
    signature = instantiated(kernel)
    names = [f"arg_{pointer.name}" for pointer in signature.pointers]
    arguments = [f"constant {signature.params} &parameters [[buffer(0)]]"]
    for slot, (pointer, name) in enumerate(zip(signature.pointers, names, strict=True), start=1):
        arguments.append(f"{pointer.declared_type()}{name} [[buffer({slot})]]")
    arguments += [f"{kind} {name} [[{attribute}]]" for kind, name, attribute in PLACE]
    shared = f"    threadgroup {signature.shared} group_memory;\n" if signature.shared else ""
    body = entry_body(kernel, ["parameters", *names, *["group_memory"] * bool(shared)])
    return (
        files.expanded(signature.file)
        + '#line 1 "entry point"\n'
        + f"[[kernel, max_total_threads_per_threadgroup({limit})]] "
        + f"void {kernel.entry_name}(\n    "
        + ",\n    ".join(arguments)
        + f") {{\n{shared}{body}}}\n"
    )
