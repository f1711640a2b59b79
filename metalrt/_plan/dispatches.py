"""The list of a plan's dispatches, and how a family's generated kernels.py adds to it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

from metalrt._dtypes import DTYPES
from metalrt._plan.layout import Layout
from metalrt._plan.plan import Binding, Dispatch
from metalrt._shading.kernels import Kernel, signatures
from metalrt._shading.params import array_getters, pack

Grid: TypeAlias = int | tuple[int, ...]
_Params = TypeVar("_Params")
_Keywords = ParamSpec("_Keywords")

MAX_GROUPS = (2**31 - 1, 65535, 65535)


@functools.lru_cache(typed=True)
def _template_argument(value: str | int) -> str:
    if isinstance(value, str):
        return DTYPES[value].shader_type if value in DTYPES else value
    return str(value).lower()


class Dispatches:
    def __init__(self) -> None:
        self.dispatches: list[Dispatch] = []


_Declaration: TypeAlias = Callable[_Keywords, None]
_Empty: TypeAlias = Callable[..., None]
_Shader: TypeAlias = Callable[Concatenate[Dispatches, _Params, Grid, int, _Keywords], None]
_CpuKernel: TypeAlias = Callable[Concatenate[Dispatches, _Params, _Keywords], None]


def _bindings(
    pointers: Sequence[tuple[str, bool]], params: object, keywords: Mapping[str, Any]
) -> tuple[Binding | None, ...]:
    """A pointer gets the array of its name in the struct, or else among the keywords."""
    getters = array_getters(type(params).__name__)
    found: list[Binding | None] = [None] * len(pointers)
    for index, (name, written) in enumerate(pointers):
        array: Layout | None = getters[name](params) if name in getters else keywords[name]
        if array is not None and 0 not in array.shape:
            found[index] = Binding(array.slot, array.offset, *array.extent(), written)
    return tuple(found)


def shader(_: type[_Params]) -> Callable[[_Declaration[_Keywords]], _Shader[_Params, _Keywords]]:
    """Makes a declaration add the KERNEL function of its name, unless the grid is empty.

    It is then called with (p, params, groups, threads) and the declared keywords. A template
    argument is a dtype's name, a name in the shaders, an int or a bool.
    """

    def launch(
        declared: _Empty, p: Dispatches, params: object, grid: Grid, threads: int, **named: Any
    ) -> None:
        declared(**named)  # which refuses a wrong keyword
        x, y, z = (*((grid,) if isinstance(grid, int) else grid), 1, 1)[:3]
        if 0 in (x, y, z):
            return
        if x > MAX_GROUPS[0] or y > MAX_GROUPS[1] or z > MAX_GROUPS[2]:
            raise OverflowError(f"a grid of {(x, y, z)} is over the limit of {MAX_GROUPS}")
        signature = signatures()[declared.__name__]
        template = tuple([_template_argument(named[key]) for key in signature.template])
        kernel = Kernel(declared.__name__, template, threads)
        bindings = _bindings([(x.name, x.written) for x in signature.pointers], params, named)
        p.dispatches.append(Dispatch(kernel, pack(params), (x, y, z), bindings))

    return lambda declared: functools.partial(launch, declared)


def cpu_kernel(
    _: type[_Params], *pointers: str
) -> Callable[[_Declaration[_Keywords]], _CpuKernel[_Params, _Keywords]]:
    """As `shader`, for a call with (p, params). The pointers that the kernel writes end in "!"."""
    marked = [(name.rstrip("!"), name.endswith("!")) for name in pointers]

    def launch(declared: _Empty, p: Dispatches, params: object, **named: Any) -> None:
        declared(**named)
        kernel = Kernel(declared.__name__.removeprefix("cpu_"))
        bindings = _bindings(marked, params, named)
        p.dispatches.append(Dispatch(kernel, pack(params), (1, 1, 1), bindings))

    return lambda declared: functools.partial(launch, declared)
