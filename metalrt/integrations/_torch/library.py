"""The ops that the patches use, as torch.library ops, for PyTorch's compiler and tracers."""

import inspect
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from metalrt import ops
from metalrt._core.launcher import Launcher
from metalrt._op import OPS, Op
from metalrt._plan.declaration import Argument, Option
from metalrt.integrations._torch.host import NO_GRADIENT
from metalrt.integrations._torch.native import is_recorded

_TYPES: dict[object, str] = {bool: "bool", int: "SymInt", float: "float"}  # or else a Literal


def _declared(item: Argument | Option, index: int, default: object) -> str:
    if isinstance(item, Argument):
        kind = f"Tensor(a{index}!)" if item.takes.state else "Tensor"
    else:
        kind = _TYPES.get(item.kind, "str")
    # PyTorch's functionalization needs the written arguments to be passed, so none has a default.
    given = "" if default is inspect.Parameter.empty or "!" in kind else f"={default!r}"
    return f"{kind}{'?' * item.optional} {item.name}{given}"


class LibraryOp:
    """Takes an op's arrays and options under the names that its planning function gives them.

    An eager call goes straight to the op, since the dispatcher would take longer than it does.
    """

    def __init__(self, name: str, fake: Callable[..., Tensor | tuple[Tensor, ...]]) -> None:
        """`fake` makes the empty results, whose sizes may be symbolic."""
        self._op, self._fake = cast(Op[tuple[str, ...]], OPS[name]), fake
        public = inspect.signature(getattr(ops, name)).parameters
        items: list[Argument | Option] = [*self._op.arguments, *self._op._declared.options]
        self._defaults = {item.name: inspect.Parameter.empty for item in items} | {
            item.name: public[item.name].default if item.name in public else None
            for item in items
            if item.name in public or item.optional
        }
        declared = [_declared(x, i, self._defaults[x.name]) for i, x in enumerate(items)]
        declared.insert(len(self._op.arguments), "*")
        results = ", ".join(["Tensor"] * len(self._op.results))
        torch.library.define(f"metalrt::{name}", f"({', '.join(declared)}) -> ({results})")
        torch.library.impl(f"metalrt::{name}", "default", self._run)
        torch.library.register_fake(f"metalrt::{name}", self._shapes)
        self.overload = getattr(torch.ops.metalrt, name).default

    def __call__(self, *arrays: Tensor | None, **named: object) -> Tensor:
        if is_compiling() or is_recorded():
            return self.overload(*arrays, **named)
        return self._run(*arrays, **named)

    def _run(self, *arrays: Tensor | None, **named: object) -> Tensor:
        values, count = tuple((self._defaults | named).values()), len(self._op.arguments)
        return Launcher.run(self._op, arrays + values[len(arrays) : count], values[count:], None)

    def _shapes(self, *arrays: Tensor | None, **named: object) -> Tensor | tuple[Tensor, ...]:
        for name, array in zip(self._op.names, arrays, strict=False):
            if array is not None and array.requires_grad and torch.is_grad_enabled():
                raise ValueError(f"{self._op.name}: {name} {NO_GRADIENT}")
        return self._fake(
            **self._defaults | dict(zip(self._defaults, arrays, strict=False)) | named
        )


def _scores(q: Tensor, keys: Tensor, page_table: Tensor | None, **_: object) -> Tensor:
    pages = 1 if page_table is None else page_table.shape[1]
    return q.new_empty((*q.shape[:2], pages * keys.shape[1]), dtype=torch.float32)


def _top(scores: Tensor, k: int, **_: object) -> tuple[Tensor, Tensor]:
    values = scores.new_empty((*scores.shape[:-1], k), dtype=torch.float32)
    return values, torch.empty_like(values, dtype=torch.int32)


gdn_layer = LibraryOp("gdn_layer", lambda z, **_: z.new_empty(z.shape))
indexer_scores = LibraryOp("indexer_scores", _scores)
indexer_topk = LibraryOp(
    "indexer_topk", lambda q, k, **_: q.new_empty((*q.shape[:2], k), dtype=torch.int32)
)
topk = LibraryOp("topk", _top)
