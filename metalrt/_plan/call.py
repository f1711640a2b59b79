"""One call of an op as its planner sees it, with the checks that ops share."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

from metalrt._plan.plan import Bound
from metalrt._plan.tensor import Tensor


class Call:
    """Has an attribute for each argument (a Tensor or None) and option, and later each result.

    The attributes also fill the kernels' parameter structs and pointers, by name; `Op.bind` adds
    those that are derived. Messages raised here get the op's name put in front.
    """

    def __init__(self) -> None:
        self.bounds: list[Bound] = []
        self._sizes: dict[str, tuple[int, str]] = {}

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self.__dict__[name] = value

    def fields(self, **changes: Any) -> dict[str, Any]:
        """The attributes, for Planner.dispatch, with some added or replaced."""
        return self.__dict__ | changes

    def refuse(self, name: str, expectation: str, got: object) -> NoReturn:
        raise ValueError(f"{name} must {expectation}, got {got}")

    def match(self, name: str, *axes: str | int) -> tuple[int, ...]:
        """Checks an argument's shape, if it was given, and returns it.

        An int is an exact length. A string names a length, which its first use sets.
        """
        tensor: Tensor | None = self.__dict__[name]
        if tensor is None:
            return ()
        matches = tensor.ndim == len(axes)
        for axis, length in zip(axes, tensor.shape if matches else (), strict=False):
            if isinstance(axis, str):
                axis = self._sizes.setdefault(axis, (length, name))[0]
            matches &= axis == length
        if not matches:
            known = [(a, *self._sizes[a]) for a in dict.fromkeys(axes) if a in self._sizes]
            notes = [f"{a} = {length} (from {src})" for a, length, src in known if src != name]
            pattern = f"[{', '.join(map(str, axes))}]"
            where = f" with {', '.join(notes)}" if notes else ""
            self.refuse(name, f"have shape {pattern}{where}", list(tensor.shape))
        return tensor.shape

    def per_item(self, name: str, count: int) -> None:
        """Checks an argument that is one number for all items, or one for each."""
        tensor: Tensor | None = self.__dict__[name]
        if tensor is not None and tensor.shape not in ((), (count,)):
            self.refuse(name, f"be a number or have shape [{count}]", list(tensor.shape))

    def bound(self, name: str, low: float, high: float, expectation: str = "") -> None:
        """Limits an argument's values, on every call that gives it as a number or a list."""
        tensor: Tensor | None = self.__dict__[name]
        if tensor is not None:
            self.bounds.append(Bound(tensor.slot, low, high, expectation or f"be in {low}..{high}"))

    def choice(self, name: str, choices: Sequence[object]) -> int:
        """Checks an option against its possible values, and returns which it is."""
        value = self.__dict__[name]
        for index, choice in enumerate(choices):
            if type(value) is type(choice) and value == choice:
                return index
        self.refuse(name, f"be one of {', '.join(map(repr, choices))}", repr(value))

    def flag(self, name: str) -> bool:
        return bool(self.choice(name, (False, True)))

    def integer(self, name: str, low: int, high: int) -> int:
        value = self.__dict__[name]
        if type(value) is not int:
            raise TypeError(f"{name} must be an int, got {value!r}")
        if not low <= value <= high:
            self.refuse(name, f"be in {low}..{high}", value)
        return value

    def number(self, name: str) -> float:
        value = self.__dict__[name]
        if type(value) not in (int, float):
            raise TypeError(f"{name} must be a number, got {value!r}")
        if not (abs(value) < 3.4e38 and math.isfinite(value)):
            self.refuse(name, "be finite in float32", value)
        return float(value)
