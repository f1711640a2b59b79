"""The checks that ops share. Each message gets the op's name put in front of it."""

from typing import NoReturn

from metalrt._plan.layout import Layout


def refuse(subject: Layout | str, expectation: str, got: object) -> NoReturn:
    name = subject if isinstance(subject, str) else subject.name
    raise ValueError(f"{name} must {expectation}, got {got}")


def within(option: str, value: int, low: int, high: int) -> int:
    if not low <= value <= high:
        refuse(option, f"be in {low}..{high}", value)
    return value


def per_item(array: Layout | None, count: int) -> None:
    """Checks an argument that is one number for all items, or one for each."""
    if array is not None and array.shape not in ((), (count,)):
        refuse(array, f"be a number or have shape [{count}]", list(array.shape))


class Shapes:
    """The named lengths of one call's axes."""

    def __init__(self) -> None:
        self._lengths: dict[str, tuple[int, str]] = {}

    def match(self, array: Layout | None, *axes: str | int) -> tuple[int, ...]:
        """Checks an argument's shape, if it was given, and returns it.

        An int is an exact length. A string names a length, which its first use sets.
        """
        if array is None:
            return ()
        matches = array.ndim == len(axes)
        for axis, length in zip(axes, array.shape if matches else (), strict=False):
            if isinstance(axis, str):
                axis = self._lengths.setdefault(axis, (length, array.name))[0]
            matches &= axis == length
        if not matches:
            names = [axis for axis in dict.fromkeys(axes) if isinstance(axis, str)]
            known = [(name, *self._lengths[name]) for name in names if name in self._lengths]
            notes = [f"{a} = {n} (from {source})" for a, n, source in known if source != array.name]
            pattern = f"[{', '.join(map(str, axes))}]"
            where = f" with {', '.join(notes)}" if notes else ""
            refuse(array, f"have shape {pattern}{where}", list(array.shape))
        return array.shape
