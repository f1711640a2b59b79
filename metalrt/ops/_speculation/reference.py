"""Float64 references for a speculative round: draft, share out the rows, and accept."""

import numpy as np
from numpy.typing import ArrayLike

from metalrt.ops._sampling.reference import (
    draw,
    lanes_of,
    temperatures_and_uniforms,
    unit,
    without_nan,
)
from metalrt.ops._shared.reference import deliver, wide
from metalrt.ops._speculation.drafts import Draft, Verdict

_Arrays = tuple[np.ndarray, ...]


def _deliver(
    out: Draft[np.ndarray] | Verdict[np.ndarray] | _Arrays | None, *results: np.ndarray
) -> _Arrays:
    if out is None:
        return results
    targets = out if isinstance(out, tuple) else vars(out).values()
    return tuple(deliver(*pair) for pair in zip(results, targets, strict=True))


def _row_counts(counts: ArrayLike | None, lanes: int, rows: int) -> np.ndarray:
    return np.broadcast_to(np.clip(rows if counts is None else counts, 1, rows), lanes)


def _softmax(scores: np.ndarray, temperature: float = 1.0) -> np.ndarray:
    weights = np.exp((scores - scores.max()) / temperature)
    return wide(weights / weights.sum())


def dflash2_select(
    logits: ArrayLike,  # [L, R, vocabulary]
    hidden: ArrayLike,  # [L, R, rank]
    predecessor: ArrayLike,  # [vocabulary, rank]
    successor: ArrayLike,  # [vocabulary, rank]
    anchors: ArrayLike,  # [L]
    *,
    temperature: ArrayLike | None = None,  # a number or [L]
    uniforms: ArrayLike | None = None,  # [L, P]
    candidates: int = 16,
    out: Draft[np.ndarray] | _Arrays | None = None,
) -> Draft[np.ndarray]:
    """Walks each lane left to right, scoring a position's best tokens against the one before."""
    logits, hidden, predecessor, successor = map(
        np.asarray, (logits, hidden, predecessor, successor)
    )
    lanes, rows, vocabulary = logits.shape
    shape = (lanes, rows - 1)
    temperatures, uniforms = temperatures_and_uniforms(temperature, uniforms, shape)
    tokens, confidence = np.full(shape, -1, np.int32), np.zeros(shape)
    shortlist = np.full((*shape, candidates), -1, np.int32)
    probabilities = np.zeros((*shape, candidates))

    for lane, previous in enumerate(np.broadcast_to(np.asarray(anchors), lanes)):
        for p in range(rows - 1):
            row = wide(logits[lane, p + 1])
            best = np.argsort(-row, kind="stable")[:candidates]  # NaN sorts last
            best = best[~np.isnan(row[best])]
            shortlist[lane, p, : best.size] = best
            if not 0 <= previous < vocabulary:
                continue
            with np.errstate(invalid="ignore"):
                context = wide(predecessor[previous]) * wide(hidden[lane, p + 1])
                scores = row[best] + (wide(successor[best]) * context).sum(-1)
            scores = without_nan(scores, -np.inf)
            if not np.isfinite(scores.max(initial=-np.inf)):
                previous = -1
                continue
            q = probabilities[lane, p, : best.size]
            if temperatures[lane]:
                q[:] = _softmax(scores, temperatures[lane])
            else:
                q[scores.argmax()] = 1.0
            previous = tokens[lane, p] = best[draw(q, uniforms[lane, p])]
            confidence[lane, p] = _softmax(scores).max()
    return Draft(*_deliver(out, tokens, shortlist, probabilities, confidence))


def verify_rows(
    confidence: ArrayLike,  # [L, P]
    cost: ArrayLike,  # [L * R + 1]
    *,
    slope: float = 1.0,
    intercept: ArrayLike | None = None,  # [P]
    maximum: ArrayLike | None = None,  # [L]
    every_row: bool = False,
    lookahead: bool = False,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Takes drafts in order of survival while the expected tokens per unit of cost rise."""
    sure = np.clip(unit(confidence), 1e-6, 1 - 1e-6)
    lanes, drafts = sure.shape
    maximum = _row_counts(maximum, lanes, drafts + 1)
    if every_row or not sure.size:
        return deliver(maximum.astype(np.int32), out)

    logit = slope * np.log(sure / (1 - sure)) + wide(0 if intercept is None else intercept)
    with np.errstate(over="ignore"):
        survival = np.cumprod(without_nan(1 / (1 + np.exp(-logit)), 0.0), axis=1)
    lane, position = np.nonzero(np.arange(drafts) < maximum[:, None] - 1)
    order = np.argsort(-survival[lane, position], kind="stable")
    offers = survival[lane, position][order]

    gain = lanes + np.concatenate([[0.0], np.cumsum(offers)])
    price = wide(cost)[lanes : lanes + gain.size]
    if lookahead:
        taken = np.argmax(gain / price)
    else:
        # worth[n + 1] > worth[n], in a form that does not lose a small survival in the sum.
        raises = offers * price[:-1] > gain[:-1] * np.diff(price)
        taken = np.argmin([*raises, False])
    rows = 1 + np.bincount(lane[order[:taken]], minlength=lanes)
    return deliver(rows.astype(np.int32), out)


def accept(
    target_logits: ArrayLike,  # [L, R, vocabulary]
    draft: Draft[np.ndarray],
    *,
    temperature: ArrayLike | None = None,  # a number or [L]
    uniforms: ArrayLike | None = None,  # [L, R]
    rows: ArrayLike | None = None,  # [L]
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    counts: ArrayLike | None = None,  # [L, vocabulary]
    presence_penalty: ArrayLike | None = None,
    repetition_penalty: ArrayLike | None = None,
    out: Verdict[np.ndarray] | _Arrays | None = None,
) -> Verdict[np.ndarray]:
    """Rejection sampling, as in Leviathan et al. and Chen et al. (2023)."""
    logits, drafted, candidates = map(np.asarray, (target_logits, draft.tokens, draft.candidates))
    probabilities = unit(draft.probabilities)
    lanes, all_rows, vocabulary = logits.shape
    temperatures, uniforms = temperatures_and_uniforms(temperature, uniforms, (lanes, all_rows))
    shaping = (top_k, top_p, min_p, counts, presence_penalty, repetition_penalty)
    settings = lanes_of(temperatures, vocabulary, *shaping)
    keep, tokens = np.ones(lanes, np.int32), np.full((lanes, all_rows), -1, np.int32)

    for lane, count in enumerate(_row_counts(rows, lanes, all_rows)):
        for p in range(count):
            keep[lane] = p + 1
            mass = settings[lane].distribution(logits[lane, p], tokens[lane, :p].tolist())
            if mass is None:
                break
            token = drafted[lane, p] if p + 1 < count else -1
            if not temperatures[lane]:
                tokens[lane, p] = mass.argmax()
                if tokens[lane, p] == token:
                    continue
                break
            if 0 <= token < vocabulary:
                real = (candidates[lane, p] >= 0) & (candidates[lane, p] < vocabulary)
                q = np.bincount(candidates[lane, p, real], probabilities[lane, p, real], vocabulary)
                if uniforms[lane, p] * q[token] < mass[token]:
                    tokens[lane, p] = token
                    continue
                residual = np.maximum(mass - q, 0.0)
                if residual.any():
                    mass = residual / residual.sum()
            tokens[lane, p] = draw(mass, uniforms[lane, -1])
            break
    return Verdict(*_deliver(out, keep, tokens, tokens[np.arange(lanes), keep - 1]))


def dynamic_conv(
    x: ArrayLike,  # [L, R, D]
    base: ArrayLike,  # [taps, D]
    delta: ArrayLike,  # [L, R, taps, groups]
    *,
    residual: ArrayLike | None = None,  # [L, R, D]
) -> np.ndarray:
    """A causal convolution along each block, whose taps each row shifts, a group at a time."""
    x, base, delta = wide(x), wide(base), wide(delta)
    weights = base + np.repeat(delta, x.shape[-1] // delta.shape[-1], axis=-1)
    y = np.zeros_like(x) if residual is None else wide(residual)
    for tap in range(min(len(base), x.shape[1])):
        y[:, tap:] += weights[:, tap:, tap] * x[:, : x.shape[1] - tap]
    return y
