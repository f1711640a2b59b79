"""The list of a plan's dispatches, to which the families' generated kernels.py add."""

from collections.abc import Sequence
from typing import TypeAlias

from metalrt._dtypes import DTYPES
from metalrt._plan.layout import Layout
from metalrt._plan.plan import Binding, Dispatch
from metalrt._shading.kernels import Kernel, signatures
from metalrt._shading.params import pack

Grid: TypeAlias = int | tuple[int, ...]
Pointers: TypeAlias = Sequence[Layout | None]

MAX_GROUPS = (2**31 - 1, 65535, 65535)


def _binding(array: Layout | None, written: bool) -> Binding | None:
    if array is None or 0 in array.shape:
        return None
    return Binding(array.slot, array.offset, *array.extent(), written)


def _template_argument(value: str | int) -> str:
    if isinstance(value, str):
        return DTYPES[value].shader_type if value in DTYPES else value
    return str(value).lower()


class Dispatches:
    def __init__(self) -> None:
        self.dispatches: list[Dispatch] = []

    def launch(
        self,
        name: str,
        template: Sequence[str | int],
        params: object,
        pointers: Pointers,
        groups: Grid,
        threads: int,
    ) -> None:
        """Adds a KERNEL function of the shaders, unless the grid is empty.

        A template argument is a dtype's name, a name in the shaders, an int or a bool.
        """
        x, y, z = (*((groups,) if isinstance(groups, int) else groups), 1, 1)[:3]
        if 0 in (x, y, z):
            return
        if any(count > limit for count, limit in zip((x, y, z), MAX_GROUPS, strict=True)):
            raise OverflowError(f"a grid of {(x, y, z)} is over the limit of {MAX_GROUPS}")
        kernel = Kernel(name, tuple(map(_template_argument, template)), threads)
        written = [pointer.written for pointer in signatures()[name].pointers]
        bindings = tuple(_binding(*pair) for pair in zip(pointers, written, strict=True))
        self.dispatches.append(Dispatch(kernel, pack(params), (x, y, z), bindings))

    def on_cpu(self, name: str, params: object, pointers: Pointers, written: Sequence[int]) -> None:
        """Adds a CPU kernel, which writes the pointers at these positions."""
        bindings = tuple(_binding(array, i in written) for i, array in enumerate(pointers))
        self.dispatches.append(Dispatch(Kernel(name), pack(params), (1, 1, 1), bindings))
