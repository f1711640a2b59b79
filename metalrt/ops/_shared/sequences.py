"""What the ops that carry a state through sequences of tokens share."""

from typing import NamedTuple, NoReturn

from metalrt._batch import Batch
from metalrt._plan.checks import refuse
from metalrt._plan.declaration import SmallInts
from metalrt._plan.layout import Layout
from metalrt._plan.planner import Planner
from metalrt.ops._shared.kernels import BatchParams

WHOLE_ROWS = Batch()
# Kernels count tokens, channels and sequences in int32, and step past the end by up to a tile.
MAX_AXIS = 2**30
INT32_MAX = 2**31 - 1


class BatchArrays(NamedTuple):
    """A Batch as an op's planner gets it, from `batch._arrays`."""

    offsets: SmallInts | None
    lengths: SmallInts | None
    slots: SmallInts | None
    fresh: SmallInts | None
    keep: SmallInts | None


def refuse_type(op: str, name: str, expected: str, got: object) -> NoReturn:
    raise TypeError(f"{op}: {name} must be {expected}, got {type(got).__name__}")


def as_batch(op: str, batch: object) -> Batch:
    if not isinstance(batch, Batch):
        refuse_type(op, "batch", "a metalrt.Batch", batch)
    return batch


def check_batch(
    p: Planner, batch: BatchArrays, max_tokens: int | None, main: Layout, pool: Layout | None
) -> BatchParams:
    """Checks a batch against the argument `main`, [B, T, ...], and a state, [slots, ...]."""
    if max(main.shape) > MAX_AXIS:
        refuse(main, f"have no axis longer than {MAX_AXIS}", list(main.shape))
    sequences, tokens = main.shape[:2]
    if batch.offsets is not None:
        if batch.offsets.ndim != 1 or not batch.offsets.size:
            refuse(batch.offsets, "have shape [n + 1]", list(batch.offsets.shape))
        if sequences != 1:
            refuse(main, "have B = 1 when the batch has offsets", list(main.shape))
        sequences = batch.offsets.size - 1
    for array in batch[1:]:
        p.match(array, sequences)

    max_tokens = tokens if max_tokens is None else min(max_tokens, tokens)
    if max_tokens < tokens and batch.offsets is None and batch.lengths is None:
        refuse("max_tokens", f"be at least T = {tokens}, as rows are whole", max_tokens)
    slots = INT32_MAX if pool is None else min(pool.shape[0], INT32_MAX)
    if pool is not None and batch.slots is None and slots < sequences:
        refuse(pool, f"have a slot for each of {sequences} sequences", slots)
    p.bound(batch.offsets, 0, tokens, f"be in 0..{tokens}, the number of tokens")
    p.bound(batch.lengths, 0, max_tokens)
    p.bound(batch.keep, 0, max_tokens)
    p.bound(batch.slots, -1, slots - 1, f"be -1 or below {slots}, the number of state slots")
    if batch.offsets is not None and not sequences:
        # No sequence covers the tokens, so one of padding zeroes them.
        return BatchParams(sequences=1, tokens=tokens, max_tokens=max_tokens, pool=0)
    return BatchParams(*batch, sequences, tokens, max_tokens, slots)


def is_uniform(batch: BatchParams) -> bool:
    """Whether the plan knows that every sequence is live and has all T tokens of its row."""
    return not (batch.offsets or batch.lengths or batch.slots) and batch.pool > 0


def count_spans(batch: BatchParams, length: int, per_row: int) -> int:
    """How many threadgroups cover the tokens in spans of `length`, as in shaders/common/spans.h."""
    return batch.tokens // length + batch.sequences if batch.offsets else batch.sequences * per_row


def check_state_out(p: Planner, state: Layout | None, target: Layout | None) -> None:
    """Checks that the array which receives a state is like it, if both were given."""
    if state is not None and target is not None:
        p.match(target, *state.shape)
        if target.dtype != state.dtype:
            raise TypeError(
                f"{target.name} must be {state.dtype}, as {state.name} is, got {target.dtype}"
            )
