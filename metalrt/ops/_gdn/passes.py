"""Cuts a long call on a GPU into passes over its tokens, which share one bounded scratch."""

from collections.abc import Iterator
from typing import NamedTuple

from metalrt._plan.layout import Layout, given
from metalrt._plan.planner import Planner
from metalrt.ops._gdn.kernels import ConvParams, DeltaRuleParams
from metalrt.ops._shared.kernels import BatchParams

_PASS_BYTES = 256 << 20
_GRAIN = 64  # tokens; a sequence that is cut at multiples of this keeps its bits


class Scratch:
    """Arrays by name. The first pass is the longest, so later ones fit in its arrays."""

    def __init__(self, p: Planner) -> None:
        self._p = p
        self._slots: dict[str, int] = {}

    def __call__(self, name: str, shape: tuple[int, ...], dtype: str = "float32") -> Layout:
        if name not in self._slots:
            self._slots[name] = self._p.scratch(shape, dtype).slot
        return Layout.packed("scratch", self._slots[name], shape, dtype)

    def rows(self, name: str, array: Layout) -> Layout:
        """The array, or a copy if one stride cannot step through its B and T."""
        if array.merged(2) is not None:
            return array
        copy = self(name, array.shape, array.dtype)
        self._p.copy(array, copy)
        return copy


class Pass(NamedTuple):
    number: int
    is_last: bool
    batch: BatchParams
    scratch: Scratch

    def cut(self, array: Layout | None) -> Layout | None:
        """Its part of a [B, T, ...] array."""
        return array and array.narrow(1, self.batch.skipped, self.batch.tokens)

    def _states(self, name: str, whole: ConvParams | DeltaRuleParams) -> tuple[Layout, Layout]:
        """What it reads and writes. Unless in place, passes hand a state on through scratch."""
        state, state_out = given(whole.state), given(whole.state_out)

        def after(number: int) -> Layout:
            return self.scratch(f"{name} {number % 2}", state.shape, state.dtype)

        if whole.in_place:
            return state, state_out
        read = after(self.number - 1) if self.number else state
        return read, state_out if self.is_last else after(self.number)

    def rule(self, whole: DeltaRuleParams) -> DeltaRuleParams:
        state, state_out = self._states("state", whole)
        q, k, v, o, g, beta = map(
            self.cut, (whole.q, whole.k, whole.v, whole.o, whole.g, whole.beta)
        )
        part = whole._replace(q=q, k=k, v=v, o=o, g=g, beta=beta)
        return part._replace(batch=self.batch, state=state, state_out=state_out)

    def conv(self, whole: ConvParams) -> ConvParams:
        state, state_out = self._states("conv state", whole)
        return whole._replace(
            batch=self.batch, x=self.cut(whole.x), state=state, state_out=state_out
        )


def passes(p: Planner, rule: DeltaRuleParams, floats: int = 0) -> Iterator[Pass]:
    """`floats` is a token's scratch beyond the rule's own.

    A batch with `offsets` or `keep` is one pass, since the host cannot tell where to cut it.
    """
    batch, scratch = rule.batch, Scratch(p)
    # A token may need copies of q and k, and its rows of a chunk's matrices.
    floats += 2 * rule.key_heads * rule.key_dim + 72 * rule.value_heads
    span = max(_PASS_BYTES // (4 * floats * max(batch.sequences, 1) * _GRAIN), 1) * _GRAIN
    if batch.offsets or batch.keep or batch.tokens <= span:
        yield Pass(0, True, batch, scratch)
        return
    for number, first in enumerate(range(0, batch.tokens, span)):
        tokens = min(span, batch.tokens - first)
        part = batch._replace(
            tokens=tokens,
            max_tokens=min(max(batch.max_tokens - first, 0), tokens),
            skipped=first,
            fresh=None if number else batch.fresh,
        )
        yield Pass(number, first + span >= batch.tokens, part, scratch)
