"""What the float64 twins share."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from metalrt._batch import Batch


def wide(array: object) -> np.ndarray:
    """A float64 copy."""
    with np.errstate(invalid="ignore"):  # signalling NaN
        return np.array(array).astype(np.float64)


def deliver(result: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    """The result, in `out` if that was given."""
    if out is None:
        return result
    out[...] = result
    return out


class Sequence(NamedTuple):
    tokens: tuple[int, slice]  # an index into [B, T, ...]
    kept: int
    slot: int
    fresh: bool
    number: int  # in the batch


def _field(values: object, default: ArrayLike | None) -> np.ndarray:
    return np.array(default if values is None else values).astype(np.int64)


def live_sequences(
    batch: Batch | None, rows: int, tokens: int, pool: int | None
) -> Iterator[Sequence]:
    """The sequences that are not padding, by the rule of shaders/common/sequence.h.

    `pool` is the number of state slots, if there are any.
    """
    batch = batch or Batch()
    if batch.offsets is None:
        row, start, span = np.arange(rows), np.zeros(rows, np.int64), np.full(rows, tokens)
    else:
        offsets = np.maximum.accumulate(_field(batch.offsets, None).clip(0, tokens))
        row, start, span = np.zeros(len(offsets) - 1, np.int64), offsets[:-1], np.diff(offsets)
    if batch.max_tokens is not None:
        span = np.minimum(span, batch.max_tokens)
    length = _field(batch.lengths, span).clip(0, span)
    kept = _field(batch.keep, length).clip(0, length)
    slots = _field(batch.slots, np.arange(len(row)))
    fresh = _field(batch.fresh, np.zeros(len(row)))
    for i, slot in enumerate(slots):
        if slot >= 0 and (pool is None or slot < pool):
            where = (int(row[i]), slice(int(start[i]), int(start[i] + length[i])))
            yield Sequence(where, int(kept[i]), int(slot), bool(fresh[i]), i)
