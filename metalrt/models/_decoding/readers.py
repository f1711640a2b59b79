"""What `feed` and `score` make of the rows of the residual stream that a prefill hands them."""

import numpy as np

from metalrt import Buffer
from metalrt.models._decoding.lanes import logprob_rows
from metalrt.models._network import Network


class Logits:
    """Has the head write the logits from a position on where the host can read them."""

    def __init__(self, network: Network, first: int, rows: int) -> None:
        self._network, self._first = network, first
        self.result = network.device.empty((rows, network.vocabulary))

    def __call__(self, position: int, x: Buffer) -> None:
        self._network.logits(x, self.result[position - self._first :][: len(x)])


class Scores:
    """Reduces each row of logits, on the device, to the log-probability of the token after it."""

    def __init__(self, network: Network, first: int, following: list[int], top: int) -> None:
        self._network, self._first, self._top, dev = network, first, top, network.device
        self._following = dev.array(np.array(following, np.int32), storage="local")
        self.result = dev.empty((len(following), 1 + 2 * top), "int32")

    def __call__(self, position: int, x: Buffer) -> None:
        rows = slice(position - self._first, position - self._first + len(x))
        if count := len(tokens := self._following[rows]):  # no token follows the last row
            logprob_rows(self._network.logits(x)[:count], tokens, self._top, self.result[rows])
