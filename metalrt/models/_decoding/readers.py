"""What `feed` and `score` make of the logits that a prefill hands them."""

import numpy as np

from metalrt import Buffer, Device
from metalrt.models._decoding.lanes import logprob_rows


class Logits:
    """Gathers the rows of logits from a position on."""

    def __init__(self, dev: Device, first: int, rows: int, vocabulary: int) -> None:
        self._first, self.result = first, dev.empty((rows, vocabulary))

    def __call__(self, position: int, logits: Buffer) -> None:
        self.result[position - self._first :][: len(logits)].copy_from(logits)


class Scores:
    """Reduces each row of logits, on the device, to the log-probability of the token after it."""

    def __init__(self, dev: Device, first: int, following: list[int], top: int) -> None:
        self._first, self._top = first, top
        self._following = dev.array(np.array(following, np.int32), storage="local")
        self.result = dev.empty((len(following), 1 + 2 * top), "int32")

    def __call__(self, position: int, logits: Buffer) -> None:
        rows = slice(position - self._first, position - self._first + len(logits))
        if count := len(tokens := self._following[rows]):  # no token follows the last row
            logprob_rows(logits[:count], tokens, self._top, self.result[rows])
