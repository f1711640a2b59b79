"""What an op's function checks a call with, and builds its plan with."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from metalrt._dtypes import SIZES
from metalrt._plan.checks import Shapes, refuse
from metalrt._plan.copy import add_copy
from metalrt._plan.dispatches import Dispatches
from metalrt._plan.layout import Layout
from metalrt._plan.overlap import overlaps_itself
from metalrt._plan.plan import Bound, Plan, Target

Form: TypeAlias = tuple[tuple[int, ...], str]  # a shape and a dtype


class NothingToWrite(Exception):
    """Ends the planning of a valid call whose results and states have no elements."""


class Planner(Dispatches):
    """An op makes its checks, then calls `results` or `output`, and then adds its dispatches.

    Each byte of a result or a state is written by one dispatch, if the op is offered on MLX.
    """

    def __init__(
        self, target: Target, arrays: Sequence[Layout | None], results: Sequence[str], staging: bool
    ) -> None:
        super().__init__()
        self.target = target
        self.match = Shapes().match
        self._arrays = arrays  # the arguments, then what came as `out`
        self._result_names = results
        self._staging = staging
        self._in_place: tuple[tuple[int, int], ...] = ()
        self._results: list[Layout | None] = [None] * len(results)
        self._written: list[Layout] = []
        self._scratch: list[Layout] = []
        self._bounds: list[Bound] = []
        self._copies_out: list[tuple[Layout, Layout]] = []

    def bound(self, array: Layout | None, low: float, high: float, expectation: str = "") -> None:
        """Limits an argument's values, on every call that gives it as a number or a list."""
        if array is not None:
            slot = next(a.slot for a in self._arrays if a is not None and a.name == array.name)
            rule = f"{array.name} must {expectation or f'be in {low}..{high}'}"
            self._bounds.append(Bound(slot, float(low), float(high), rule))

    def results(
        self,
        *forms: Form,
        states: Iterable[Layout | None] = (),
        over: Sequence[str] = (),
    ) -> tuple[Layout, ...]:
        """The op's results, in their declared order, or none for a call without outputs.

        `states` are the arguments that it writes. `out` may be the very array given as one named
        in `over`. If nothing has an element to write, this does not return: the plan is complete.
        """
        first = len(self._arrays) - len(self._results)
        if not forms and any(self._arrays[first:]):
            raise ValueError("out must be None for a call without outputs")
        results = [self._result(first, index, *form) for index, form in enumerate(forms)]
        self._results[: len(results)] = results
        self._written = [*filter(None, states), *results]
        for array in self._written:
            _check_written(array)
        if not any(array.size for array in self._written):
            self.dispatches, self._scratch = [], []
            raise NothingToWrite
        self._in_place = tuple(
            (result.slot, array.slot)
            for result in (results if over else ())
            for array in filter(None, self._arrays[:first])
            if array.name in over and _placement(array) == _placement(result)
        )
        return tuple(map(self.addressable, results))

    def output(
        self, form: Form, wanted: bool, states: Iterable[Layout | None] = ()
    ) -> Layout | None:
        """As `results`, for an op whose one result may not be wanted."""
        return next(iter(self.results(*[form] * wanted, states=states)), None)

    def _result(self, first: int, index: int, shape: tuple[int, ...], dtype: str) -> Layout:
        out = self._arrays[first + index]
        if out is None:
            return Layout.packed(self._result_names[index], first + index, shape, dtype)
        if out.dtype != dtype:
            raise TypeError(f"{out.name} must be {dtype}, got {out.dtype}")
        if out.shape != shape:
            refuse(out, f"have shape {list(shape)}", list(out.shape))
        return out

    def scratch(self, shape: tuple[int, ...], dtype: str) -> Layout:
        """An uninitialised array that lasts for the call.

        On MLX each write makes a new array, so a dispatch cannot rely on what it held.
        """
        slot = len(self._arrays) + len(self._scratch)
        self._scratch.append(Layout.packed("scratch", slot, shape, dtype))
        return self._scratch[-1]

    def staged(self, array: Layout) -> Layout:
        """A contiguous, aligned stand-in: filled now for an input, copied out last for a result."""
        stand_in = self.scratch(array.shape, array.dtype)._replace(name=array.name)
        stand_ins = (pair[0] for pair in self._copies_out)
        is_result = any(array.slot == other.slot for other in (*self._written, *stand_ins))
        if is_result:
            self._copies_out.append((stand_in, array))
        else:
            self.copy(array, stand_in)
        return stand_in

    def addressable(self, array: Layout) -> Layout:
        """The array, staged if misaligned or reversed, as all but the states are for an op."""
        usable = array.alignment >= SIZES[array.dtype] and min(array.byte_strides or (0,)) >= 0
        return array if usable or not self._staging else self.staged(array)

    def dense_rows(self, array: Layout) -> Layout:
        """The array, staged unless its last axis has unit stride."""
        return array if array.unit_stride(-1) else self.staged(array)

    def matrix(self, array: Layout) -> Layout:
        """The array as [rows, last axis], staged if its leading axes do not merge."""
        merged = array if array.ndim == 2 else array.merged(array.ndim - 1)
        return self.matrix(self.staged(array)) if merged is None else merged

    def copy(self, source: Layout, target: Layout) -> None:
        """Copies between arrays of one shape and dtype."""
        add_copy(self, self.target, source, target)

    def finish(self) -> Plan:
        for stand_in, result in reversed(self._copies_out):
            self.copy(stand_in, result)
        return Plan(
            tuple(self.dispatches),
            tuple(self._results),
            tuple(self._scratch),
            tuple(array.slot for array in self._written),
            tuple(self._bounds),
            self._in_place,
        )


def _placement(array: Layout) -> tuple[object, ...]:
    return array.shape, array.byte_strides, array.dtype


def _check_written(array: Layout) -> None:
    if not array.writable:
        refuse(array, "be writable", "a read-only array")
    if overlaps_itself(array):
        got = f"shape {list(array.shape)} with byte strides {array.byte_strides}"
        refuse(array, "not overlap itself", got)
