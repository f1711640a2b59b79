"""What the scheduler asks of a runner, and what it knows of one."""

import enum
from typing import NamedTuple

from metalrt.models._decoding.pool import Snapshot
from metalrt.models._decoding.request import Request

STEPPED = 16  # up to this many tokens, the decode kernels give the bits of single steps


class Limits(NamedTuple):
    """What a scheduler knows of its model and its device.

    Attributes:
        rows: The most that a round runs for one sequence.
        chunk: The prompt tokens of one step; `shared_chunk`, of one in which others are decoding.
        pairs: A bound on a step's tokens times their keys.
        reach: How many tokens the caches can rewind. None is any number, with no snapshots.
        exact: The kernels that compute a token decide its bits, so a recomputed one takes the same.
    """

    slots: int
    rows: int
    chunk: int
    shared_chunk: int
    pairs: int
    reach: int | None
    exact: bool


class Move(enum.Enum):
    PAGE = enum.auto()  # from page to page
    FORK = enum.auto()  # states and windows, from slot to slot
    SAVE = enum.auto()  # from a slot to a snapshot's row
    RESTORE = enum.auto()  # from a snapshot's row to a slot


class Copy(NamedTuple):
    move: Move
    source: int
    target: int
    position: int = 0


class Piece(NamedTuple):
    """Tokens of one request to compute, with the snapshots to take on the way.

    Attributes:
        stepped: It takes the decode kernels, and not those for prompts.
        draws: It ends a prompt, so a token is to be drawn.
    """

    request: Request
    start: int
    stop: int
    saves: list[Snapshot]
    stepped: bool
    draws: bool
