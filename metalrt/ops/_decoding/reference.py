"""The end of a round, one lane at a time."""

import itertools

import numpy as np

from metalrt.ops._decoding import op


def advance(
    lanes: np.ndarray,
    tokens: np.ndarray,
    stops: np.ndarray,
    reports: np.ndarray,
    *,
    vocabulary: int,
    advice: np.ndarray | None = None,
    counts: np.ndarray | None = None,
    notes: np.ndarray | None = None,
) -> None:
    """The twin of the private op."""
    for index, lane in enumerate(lanes):
        slot = lane[op.KEPT_SLOT] = lane[op.SLOT] if 0 <= lane[op.SLOT] < len(reports) else -1
        if slot < 0:
            continue
        is_stop = np.unpackbits(stops[index].view(np.uint8), bitorder="little")
        allowed = tokens[index, : max(lane[op.REMAINING], 0)]
        new = list(itertools.takewhile(lambda token: 0 <= token < vocabulary, allowed))
        new = new[: next((i + 1 for i, token in enumerate(new) if is_stop[token]), None)]
        report = reports[slot, lane[op.TURN] & 1]
        report[[op.COUNT, op.ADVICE]] = len(new), 0 if advice is None else advice[index]
        report[op.REPORT_WORDS :][: len(new)] = new
        if counts is not None:
            np.add.at(counts[index], new, 1)
        if notes is not None:
            kept = notes[index, : len(new)].ravel()
            report[op.REPORT_WORDS + tokens.shape[1] :][: kept.size] = kept
        ended = not new or is_stop[new[-1]] or len(new) == lane[op.REMAINING]
        lane[[op.TOKEN, op.SLOT]] = (-1, -1) if ended else (new[-1], slot)
        lane[[op.POSITION, op.REMAINING]] += np.array([len(new), -len(new)], np.int32)
        lane[[op.TURN, op.KEPT]] = ~lane[op.TURN] & 1, len(new)
