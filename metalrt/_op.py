"""An op: one typed function that plans a call, and the cache that runs its plans again."""

import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar, overload

import numpy as np

from metalrt._core.launcher import Launcher
from metalrt._plan.declaration import Declaration
from metalrt._plan.layout import Layout
from metalrt._plan.plan import Plan, Target
from metalrt._plan.planner import NothingToWrite, Planner
from metalrt._types import A

_Results = TypeVar("_Results", bound=tuple[str, ...])
_Options = tuple[object, ...]

OPS: dict[str, Launcher] = {}


class Op(Launcher, Generic[_Results]):
    """`run` and `plan` take the arrays and the options in the order of the function's signature.

    To have a public function hand its call to you instead, pass it `out=Delegate(handler)`.
    """

    # Python calls a bound method in a slot some 20 ns sooner than one that a subclass inherits.
    __slots__ = ("__dict__", "run")

    def __init__(
        self,
        function: Callable[..., None],
        name: str,
        results: _Results,
        frameworks: bool,
        staging: bool,
    ) -> None:
        self._function, self._staging = function, staging
        self._declared = Declaration(function)
        self.arguments = self._declared.arguments
        lists = tuple(a.takes.dtypes[0] if a.takes.lists else None for a in self.arguments)
        super().__init__(name, tuple(a.name for a in self.arguments), lists, results, frameworks)
        self.run = super().run  # type: ignore[method-assign, assignment]

    if TYPE_CHECKING:

        @overload  # type: ignore[no-overload-impl, override]
        def run(  # type: ignore[overload-overlap]
            self: "Op[tuple[str]]", arrays: tuple[A, *_Options], options: _Options, out: object
        ) -> A: ...
        @overload
        def run(
            self: "Op[tuple[str, str]]", arrays: tuple[A, *_Options], options: _Options, out: object
        ) -> tuple[A, A]: ...
        @overload
        def run(
            self, arrays: tuple[A, *_Options], options: _Options, out: object
        ) -> tuple[A, ...]: ...

    def plan(
        self, target: Target, layouts: Sequence[Layout | None], options: Sequence[object]
    ) -> Plan:
        """Checks a call and plans it for any target, running nothing.

        `layouts` are the arguments, then what came as `out`, each in its slot.
        """
        planner = Planner(target, layouts, self.results, self._staging)
        try:
            self._call(planner, layouts, options)
            return planner.finish()
        except NothingToWrite:
            return planner.finish()
        except (TypeError, ValueError) as error:
            raise type(error)(f"{self.name}: {error}").with_traceback(error.__traceback__) from None
        except (struct.error, OverflowError) as error:
            message = f"{self.name}: the arrays are too large for one call: {error}"
            raise ValueError(message) from None

    def _call(self, p: Planner, layouts: Sequence[Layout | None], values: Sequence[object]) -> None:
        pairs = list(zip(self.arguments, layouts, strict=False))
        for argument, array in pairs:
            argument.check(array)
        options = {}
        for option, value in zip(self._declared.options, values, strict=True):
            options[option.name] = value.item() if isinstance(value, np.generic) else value
            option.check(options[option.name])
        arrays = (x if x is None or a.takes.state else p.addressable(x) for a, x in pairs)
        self._function(p, *self._declared.grouped(arrays), **options)


def op(
    name: str, *, results: _Results, frameworks: bool = False, staging: bool = True
) -> Callable[[Callable[..., None]], Op[_Results]]:
    """Makes an Op of a planning function, whose signature _plan/declaration.py describes.

    With `frameworks` it also takes PyTorch's and MLX's arrays. Without `staging` its kernels get
    misaligned and reversed arrays as they are.
    """

    def declare(function: Callable[..., None]) -> Op[_Results]:
        made = Op(function, name, results, frameworks, staging)
        if OPS.setdefault(name, made) is not made:
            raise ValueError(f"two ops are named {name}")
        return made

    return declare
