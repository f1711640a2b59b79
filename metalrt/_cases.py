"""One sample call, and how to compare it with the reference on any kind of array."""

import dataclasses
import importlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from metalrt import ops, reference


@dataclasses.dataclass(frozen=True)
class Case:
    """A call of `metalrt.ops.<op>` on NumPy arrays.

    Float results and states must meet `tolerance` in relative norm. Integers must be equal, so a
    case keeps its scores further apart than their rounding.
    """

    op: str
    label: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    tolerance: float = 1e-5

    def __str__(self) -> str:
        return f"{self.op}[{self.label}]"

    def run(self, put: Callable[[np.ndarray], Any], module: Any = ops) -> list[Any]:
        """Calls the op on arrays that `put` makes from copies, and lists results and arguments."""
        args, kwargs = map_arrays(lambda x: put(x.copy(order="K")), (self.args, self.kwargs))
        return arrays_in((getattr(module, self.op)(*args, **kwargs), args, kwargs))


def all_cases(*families: str) -> Iterator[Case]:
    """What `cases()` gives in each family's cases.py, or in those of some families."""
    found = sorted(path.parent.name[1:] for path in Path(ops.__file__).parent.glob("_*/cases.py"))
    for family in families or found:
        yield from importlib.import_module(f"metalrt.ops._{family}.cases").cases()


def map_arrays(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies a function to each array in nested tuples, dicts and dataclasses."""
    if hasattr(value, "shape") and not isinstance(value, np.generic):
        return function(value)
    if isinstance(value, tuple):
        return tuple(map_arrays(function, item) for item in value)
    if isinstance(value, dict):
        return {key: map_arrays(function, item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
        return type(value)(**map_arrays(function, fields))
    return value


def arrays_in(value: Any) -> list[Any]:
    found: list[Any] = []

    def note(array: Any) -> Any:
        found.append(array)
        return array

    map_arrays(note, value)
    return found


def relative_error(result: Any, expected: Any) -> float:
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


def measure(case: Case, put: Callable[[np.ndarray], Any], get: Callable[[Any], Any]) -> float:
    """The worst error in a case's results and arguments, run on the arrays that `put` makes."""
    pairs = zip(case.run(put), case.run(np.asarray, reference), strict=True)
    return max(relative_error(get(result), expected) for result, expected in pairs)
