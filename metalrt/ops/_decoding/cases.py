"""A sample call of the op that ends a round."""

from collections.abc import Iterator

import numpy as np

from metalrt._cases import Case
from metalrt.ops._decoding import op, reference


def cases() -> Iterator[Case]:
    """Lanes that go on, meet a stop token, run out, are padding, and have no finite logits."""
    lanes = np.zeros((5, op.LANE_WORDS), np.int32)
    lanes[:, op.SLOT], lanes[:, op.REMAINING] = (3, 0, 1, -1, 2), (9, 9, 2, 9, 9)
    lanes[:, op.TURN], lanes[:, op.POSITION] = (1, 0, 1, 0, 0), 7
    tokens = np.array([[5, 6, -1], [5, 63, 6], [1, 2, 3], [1, 2, 3], [-1, 1, 1]], np.int32)
    stops = np.tile(np.array([0, -(2**31), 0], np.int32), (5, 1))
    arrays = lanes, tokens, stops, np.zeros((4, 2, op.REPORT_WORDS + 9), np.int32)
    advice, counts = np.arange(5, dtype=np.int32), np.zeros((5, 70), np.int32)
    notes = np.arange(30, dtype=np.int32).reshape(5, 3, 2)
    options = {"vocabulary": 70, "advice": advice, "counts": counts, "notes": notes}
    yield Case("advance", "three rows", arrays, options, modules=(op, reference))
