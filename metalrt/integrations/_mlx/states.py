"""How a state stands among the arguments that either route gets."""

from typing import NamedTuple

import mlx.core as mx


class State(NamedTuple):
    array: mx.array
    swapped: bool = False  # the op takes it with its last two axes exchanged
    new: bool = False  # it stands for an array like this one, which receives the new state
