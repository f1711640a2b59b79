"""How several sequences share one call."""

import collections
import dataclasses
import itertools
import operator
from collections.abc import Sequence

import numpy as np

from metalrt._core.values import Values
from metalrt._types import Array

FIELDS = ("offsets", "lengths", "slots", "fresh", "keep")
_INT32_MAX = 2**31 - 1
_LOWEST = {"slots": -1, "fresh": -(2**31)}


def _integer(name: str, value: object) -> int:
    if name == "fresh" and isinstance(value, bool | np.bool_):
        return int(value)
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        kind = "be an int" if name == "max_tokens" else "hold ints"
        raise TypeError(f"Batch: {name} must {kind}, got {value!r}")
    lowest = _LOWEST.get(name, 0)
    if not lowest <= value <= _INT32_MAX:
        raise ValueError(f"Batch: {name} must be in {lowest}..{_INT32_MAX}, got {value}")
    return int(value)


def _check_counts(lists: dict[str, tuple[int, ...]]) -> None:
    if lists.get("offsets") == ():
        raise ValueError("Batch: offsets must have n + 1 entries for n sequences, got none")
    counts = [(name, len(values) - (name == "offsets")) for name, values in lists.items()]
    for (first, expected), (name, count) in itertools.pairwise(counts):
        if count != expected:
            raise ValueError(
                f"Batch: {name} must have an entry for each of the {expected} sequences of "
                f"{first}, got {count}"
            )


def _check_slots(lists: dict[str, tuple[int, ...]], fresh_is_known: bool) -> bool:
    """Says whether sequences share a slot, which they may if none of them can write to it."""
    slots = lists.get("slots", ())
    shared = {slot for slot, count in collections.Counter(slots).items() if slot >= 0 and count > 1}
    keep = lists.get("keep", (1,) * len(slots))
    fresh = lists.get("fresh", (int(not fresh_is_known),) * len(slots))
    for slot, kept, zeroed in zip(slots, keep, fresh, strict=False):
        if slot in shared and (kept or zeroed):
            raise ValueError(
                f"Batch: slots must not repeat a live slot, got {slot} twice, unless lists show "
                "that its sequences keep no tokens and are not fresh"
            )
    return bool(shared)


def _spans(offsets: tuple[int, ...]) -> tuple[int, ...]:
    spans = tuple(map(operator.sub, offsets[1:], offsets))
    if min(spans, default=0) < 0:
        at = next(i for i, span in enumerate(spans) if span < 0)
        raise ValueError(
            f"Batch: offsets must not decrease, got {offsets[at + 1]} after {offsets[at]}"
        )
    return spans


def _check_within(name: str, values: tuple[int, ...], limits: tuple[int, ...]) -> None:
    for i, (value, limit) in enumerate(zip(values, limits, strict=False)):
        if value > limit:
            raise ValueError(
                f"Batch: {name}[{i}] must be at most its sequence's {limit} tokens, got {value}"
            )


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """How n sequences share one call. The same object serves every layer.

    Each field but `max_tokens` is a list, which is checked and copied now, or an int32 array on the
    op's device, which the kernel reads when it runs. In an array, a slot out of range is padding
    and the other fields are clamped. Tokens outside every sequence give zero.

    Attributes:
        offsets: [n + 1]. B is 1, and sequence i is tokens offsets[i]..offsets[i + 1]. By default
            there are B sequences of T tokens.
        lengths: [n]. Only the first lengths[i] tokens count.
        slots: [n]. The index in the states, by default i. -1 is padding: its output is zero and
            no state is touched. Sequences that keep no tokens may share a slot.
        fresh: [n]. Non-zero starts from a zero state, whatever the slot holds.
        keep: [n]. Outputs cover all the tokens, but the states advance by the first keep[i] only.
        max_tokens: A bound on every sequence's length, from which kernels and scratch are chosen.
            By default it comes from a list of offsets, or else is T.
    """

    offsets: Array | Sequence[int] | None = None
    lengths: Array | Sequence[int] | None = None
    slots: Array | Sequence[int] | None = None
    fresh: Array | Sequence[int] | None = None
    keep: Array | Sequence[int] | None = None
    max_tokens: int | None = None
    # What the ops pass on: the five arrays, and the bound on lengths.
    _arrays: tuple[object, object, object, object, object] = dataclasses.field(
        init=False, repr=False
    )
    _bound: int | None = dataclasses.field(init=False, repr=False)
    _shares_slots: bool = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        lists = self._freeze_lists()
        _check_counts(lists)
        object.__setattr__(self, "_shares_slots", _check_slots(lists, self.fresh is None))
        spans = _spans(lists.get("offsets", ()))
        lengths = lists.get("lengths", spans)
        _check_within("lengths", lengths, spans)
        _check_within("keep", lists.get("keep", ()), lengths)

        longest = max(lengths, default=0)
        bound = None
        if self.max_tokens is not None:
            bound = _integer("max_tokens", self.max_tokens)
            if longest > bound and (self.lengths is None or "lengths" in lists):
                raise ValueError(
                    f"Batch: max_tokens must be at least the longest sequence's {longest}, "
                    f"got {bound}"
                )
        elif "offsets" in lists:
            # A power of two, so that batches of similar lengths share a plan.
            bound = 1 << max(longest - 1, 0).bit_length()

        arrays = tuple(
            Values(name, list(lists[name]), "int32") if name in lists else getattr(self, name)
            for name in FIELDS
        )
        object.__setattr__(self, "_arrays", arrays)
        object.__setattr__(self, "_bound", bound)

    def __reduce__(self) -> tuple[object, ...]:
        return _rebuild, ({name: getattr(self, name) for name in (*FIELDS, "max_tokens")},)

    def _freeze_lists(self) -> dict[str, tuple[int, ...]]:
        lists = {}
        for name in FIELDS:
            value = getattr(self, name)
            if isinstance(value, list | tuple | range):
                lists[name] = tuple([_integer(name, item) for item in value])
                object.__setattr__(self, name, lists[name])
            elif value is not None and not getattr(value, "shape", ()):
                raise TypeError(f"Batch: {name} must be a list or an int32 array, got {value!r}")
        return lists


def _rebuild(fields: dict[str, object]) -> Batch:
    return Batch(**fields)  # type: ignore[arg-type]
