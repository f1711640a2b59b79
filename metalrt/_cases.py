"""Sample calls of the ops, and how to compare one with its reference on any kind of array."""

import dataclasses
import importlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

import metalrt
from metalrt import ops, reference

_T = TypeVar("_T")
_Put = Callable[[np.ndarray], object]


class OnDevice:
    """An argument that is made for the device of its case's arrays, as a Weight is."""

    def __init__(self, make: Callable[[metalrt.Device], object]) -> None:
        self.make = make


@dataclasses.dataclass(frozen=True)
class Case:
    """A call of `metalrt.ops.<op>` on NumPy arrays.

    Float results and states must meet `tolerance` in relative norm. Integers must be equal, so a
    case keeps its scores further apart than their rounding.
    """

    op: str
    label: str
    args: tuple[object, ...]
    kwargs: Mapping[str, object] = dataclasses.field(default_factory=dict)
    tolerance: float = 1e-5
    # Where a private op and its twin are. Public ones are in `ops` and `reference`.
    modules: tuple[ModuleType, ModuleType] = (ops, reference)

    def __str__(self) -> str:
        return f"{self.op}[{self.label}]"

    def arguments(self, put: _Put) -> tuple[tuple[object, ...], Mapping[str, object]]:
        """With the arrays that `put` makes from copies."""
        placed = map_arrays(lambda x: put(x.copy(order="K")), (self.args, self.kwargs))
        first = arrays_in(placed)[0] if arrays_in(placed) else put(np.zeros(1, np.int32))
        dev = first.device if isinstance(first, metalrt.Buffer) else metalrt.device("cpu")
        return _mapped(lambda x: x.make(dev) if isinstance(x, OnDevice) else x, placed)

    def run(self, put: _Put, module: ModuleType | None = None) -> list[np.ndarray]:
        """Calls the op, and lists the arrays among its results and arguments."""
        args, kwargs = self.arguments(put)
        result = getattr(module or self.modules[0], self.op)(*args, **kwargs)
        return arrays_in((result, args, kwargs))


def all_cases(*families: str) -> Iterator[Case]:
    """What `cases()` gives in each family's cases.py, or in those of some families."""
    found = sorted(path.parent.name[1:] for path in Path(ops.__file__).parent.glob("_*/cases.py"))
    for family in families or found:
        yield from importlib.import_module(f"metalrt.ops._{family}.cases").cases()


def _mapped(function: Callable[[object], object], value: _T) -> _T:
    """Applies a function to each leaf of nested tuples, dicts and dataclasses."""
    if isinstance(value, tuple):
        return cast(_T, tuple(_mapped(function, item) for item in value))
    if isinstance(value, dict):
        return cast(_T, {key: _mapped(function, item) for key, item in value.items()})
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
        return cast(_T, type(value)(**_mapped(function, fields)))
    return cast(_T, function(value))


def map_arrays(function: _Put, value: _T) -> _T:
    """Applies a function to each array in nested tuples, dicts and dataclasses."""

    def visit(leaf: object) -> object:
        is_array = hasattr(leaf, "ndim") and not isinstance(leaf, np.generic | np.dtype)
        return function(cast(np.ndarray, leaf)) if is_array else leaf

    return _mapped(visit, value)


def arrays_in(value: object) -> list[np.ndarray]:
    found: list[np.ndarray] = []

    def note(array: np.ndarray) -> np.ndarray:
        found.append(array)
        return array

    map_arrays(note, value)
    return found


def relative_error(result: ArrayLike, expected: ArrayLike) -> float:
    """The relative error in norm; infinite if shapes, integers or non-finite values differ."""
    exact = np.asarray(expected).dtype.kind in "iu"
    result, expected = np.asarray(result, np.float64), np.asarray(expected, np.float64)
    if result.shape != expected.shape:
        return np.inf
    close = np.isfinite(expected) & (not exact)
    if not np.array_equal(result[~close], expected[~close], equal_nan=True):
        return np.inf
    difference = np.linalg.norm(result[close] - expected[close])
    if not difference:
        return 0.0
    scale = np.linalg.norm(expected[close])
    return float(difference / scale) if scale and np.isfinite(difference) else np.inf


def measure(case: Case, put: _Put, get: Callable[[np.ndarray], ArrayLike]) -> float:
    """The worst error in a case's results and arguments, run on the arrays that `put` makes."""
    pairs = zip(case.run(put), case.run(np.asarray, case.modules[1]), strict=True)
    return max(relative_error(get(result), expected) for result, expected in pairs)
