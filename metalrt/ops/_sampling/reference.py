"""Float64 references for drawing tokens."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from metalrt.ops._shared.reference import deliver, wide
from metalrt.ops._topk.reference import topk

_LEAST_NORMAL = float(np.finfo(np.float32).tiny)


def without_nan(values: np.ndarray, replacement: float) -> np.ndarray:
    return np.where(np.isnan(values), replacement, values)


def unit(values: ArrayLike) -> np.ndarray:
    return without_nan(wide(values).clip(0.0, 1.0), 0.0)


def _per_lane(values: ArrayLike | None, lanes: int, neutral: float) -> np.ndarray:
    return np.broadcast_to(wide(neutral if values is None else values), lanes)


def _penalties(values: ArrayLike | None, lanes: int) -> np.ndarray:
    given = _per_lane(values, lanes, 0)
    return np.where(np.isfinite(given), given, 0.0)


def _repetitions(values: ArrayLike | None, lanes: int) -> np.ndarray:
    given = _per_lane(values, lanes, 1)
    return np.where(np.isfinite(given) & (given >= _LEAST_NORMAL), given, 1.0)


def _repeated(logits: np.ndarray, factor: float) -> np.ndarray:
    return wide(np.where(logits > 0, logits / factor, logits * factor))


def temperatures_and_uniforms(
    temperature: ArrayLike | None, uniforms: ArrayLike | None, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Each lane's temperature, 0 where it is greedy, and its uniforms."""
    given = _per_lane(temperature, shape[0], 0)
    temperatures = np.where(given >= _LEAST_NORMAL, np.minimum(given, 1e30), 0.0)
    if uniforms is None and temperatures.any():
        raise ValueError("temperature must be 0 unless uniforms are given")
    return temperatures, np.broadcast_to(unit(0 if uniforms is None else uniforms), shape)


def draw(probabilities: np.ndarray, uniform: float) -> int:
    """The first index whose running sum exceeds `uniform`, or else the last that has any mass."""
    (beyond,) = np.nonzero(np.cumsum(probabilities) > uniform)
    return int(beyond[0] if beyond.size and uniform < 1 else np.flatnonzero(probabilities)[-1])


class Lane(NamedTuple):
    """One lane's settings."""

    temperature: float
    top_k: float
    top_p: float
    min_p: float
    counts: np.ndarray  # [vocabulary]
    presence: float
    repetition: float

    def distribution(self, logits: np.ndarray, seen: Sequence[int] = ()) -> np.ndarray | None:
        """Each token's chance, or None if the best logit is not finite. `seen` is penalised too."""
        row = without_nan(wide(logits), -np.inf)
        penalised = self.counts > 0
        penalised[list(seen)] = True
        row = np.where(penalised, _repeated(row, self.repetition) - self.presence, row)
        if not np.isfinite(row.max(initial=-np.inf)):
            return None
        if not self.temperature:
            return wide(np.arange(row.size) == row.argmax())

        ranked = np.argsort(-row, kind="stable")
        weights = np.exp((row[ranked] - row.max()) / self.temperature)
        if self.top_k > 0:
            weights[int(self.top_k) :] = 0
        if self.top_p < 1:
            running = np.cumsum(weights)
            weights[np.argmax(running >= self.top_p * running[-1]) + 1 :] = 0
        weights[weights < self.min_p] = 0
        row[ranked] = weights / weights.sum()
        return row


def lanes_of(
    temperatures: np.ndarray,
    vocabulary: int,
    top_k: ArrayLike | None,
    top_p: ArrayLike | None,
    min_p: ArrayLike | None,
    counts: ArrayLike | None,
    presence_penalty: ArrayLike | None,
    repetition_penalty: ArrayLike | None,
) -> list[Lane]:
    """A setting that is absent, or makes no sense, gets its neutral value."""
    lanes = len(temperatures)
    columns = (
        temperatures,
        _per_lane(top_k, lanes, 0),
        _per_lane(top_p, lanes, 1),
        unit(_per_lane(min_p, lanes, 0)),
        np.broadcast_to(np.asarray(0 if counts is None else counts), (lanes, vocabulary)),
        _penalties(presence_penalty, lanes),
        _repetitions(repetition_penalty, lanes),
    )
    return [Lane(*settings) for settings in zip(*columns, strict=True)]


def sample(
    logits: ArrayLike,  # [L, vocabulary]
    *,
    temperature: ArrayLike | None = None,  # a number or [L], like every setting
    uniforms: ArrayLike | None = None,  # [L]
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    counts: ArrayLike | None = None,  # [L, vocabulary]
    presence_penalty: ArrayLike | None = None,
    repetition_penalty: ArrayLike | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Penalties, temperature, top-k, top-p and min-p, and then a draw in token order."""
    rows = np.asarray(logits)
    temperatures, draws = temperatures_and_uniforms(temperature, uniforms, rows.shape[:1])
    settings = (top_k, top_p, min_p, counts, presence_penalty, repetition_penalty)
    tokens = np.empty(len(rows), np.int32) if out is None else out
    for index, lane in enumerate(lanes_of(temperatures, rows.shape[1], *settings)):
        chances = lane.distribution(rows[index])
        tokens[index] = -1 if chances is None else draw(chances, draws[index])
    return tokens


def _bits(words: ArrayLike, vocabulary: int) -> np.ndarray:
    """Bit masks [..., words] as bool [..., vocabulary]."""
    tokens = np.arange(vocabulary)
    return np.asarray(np.asarray(words)[..., tokens // 32] >> tokens % 32 & 1, bool)


def adjust_logits(
    logits: ArrayLike,  # [L, R, vocabulary] or [L, vocabulary]
    *,
    drafts: ArrayLike | None = None,  # [L, R - 1]
    counts: ArrayLike | None = None,  # [L, vocabulary]
    seen: ArrayLike | None = None,  # [L, words]
    repetition_penalty: ArrayLike | None = None,  # a number or [L], like the other two
    presence_penalty: ArrayLike | None = None,
    frequency_penalty: ArrayLike | None = None,
    bias: ArrayLike | None = None,  # [L, vocabulary]
    allowed: ArrayLike | None = None,  # [L, R, words] or [L, words]
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Repetition, presence and frequency penalties, then the bias, and then the mask."""
    result = wide(logits)
    rows = result if result.ndim == 3 else result[:, None]
    lanes, _, vocabulary = rows.shape
    times = np.zeros(rows.shape) + (0 if counts is None else wide(counts).clip(0)[:, None])
    for lane, tokens in enumerate(() if drafts is None else np.asarray(drafts).tolist()):
        for row, token in enumerate(itertools.takewhile(range(vocabulary).__contains__, tokens)):
            times[lane, row + 1 :, token] += 1
    occurred = (times > 0) | (False if seen is None else _bits(seen, vocabulary)[:, None])
    for lane, factor in enumerate(_repetitions(repetition_penalty, lanes)):
        rows[lane] = np.where(occurred[lane], _repeated(rows[lane], factor), rows[lane])
    rows -= _penalties(presence_penalty, lanes)[:, None, None] * (times > 0)
    rows -= _penalties(frequency_penalty, lanes)[:, None, None] * times
    with np.errstate(invalid="ignore"):  # inf - inf
        rows += 0 if bias is None else wide(bias)[:, None]
    if allowed is not None:
        result[~_bits(allowed, vocabulary)] = -np.inf
    return deliver(result, out)


def logprobs(
    logits: ArrayLike,  # [..., vocabulary]
    tokens: ArrayLike,  # [...]
    top: int = 0,
    out: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A log-softmax, read at the tokens and at the `top` best."""
    rows = without_nan(wide(logits), -np.inf)
    best = rows.max(-1, keepdims=True)
    shifted = rows - np.where(np.isfinite(best), best, np.nan)
    table = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    wanted = np.broadcast_to(np.asarray(tokens, np.int64), rows.shape[:-1])[..., None]
    inside = wanted.clip(0, rows.shape[-1] - 1)
    own = np.where(wanted == inside, np.take_along_axis(table, inside, -1), np.nan)[..., 0]
    _, ranked = topk(np.where(table > -np.inf, rows, np.nan), top)
    listed = np.where(ranked < 0, -np.inf, np.take_along_axis(table, ranked, -1))
    own_out, listed_out, ranked_out = out or (None, None, None)
    return deliver(own, own_out), deliver(listed, listed_out), deliver(ranked, ranked_out)


def uniforms(
    seeds: ArrayLike,  # a number or [L]
    positions: ArrayLike,  # a number or [L]
    count: int,
    *,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Threefry-2x32-20 (Salmon et al., 2011) of (position, draw), with the seed as its key."""
    key, places = np.broadcast_arrays(np.atleast_1d(seeds).astype(np.int64), np.asarray(positions))
    low, high = key.astype(np.uint32)[:, None], (key >> 32).astype(np.uint32)[:, None]
    keys = (low, high, low ^ high ^ 0x1BD11BDA)
    first = places.astype(np.uint32)[:, None] + low
    second = np.arange(count, dtype=np.uint32) + high
    for stage in range(1, 6):
        for distance in (13, 15, 26, 6) if stage % 2 else (17, 29, 16, 24):
            first = first + second
            second = (second << distance | second >> (32 - distance)) ^ first
        first, second = first + keys[stage % 3], second + keys[(stage + 1) % 3] + stage
    return deliver((first >> 8) / 2**24, out)
