"""What the host knows of a sequence, and of the call that is extending it."""

import dataclasses
import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal, NamedTuple

from metalrt.models._decoding.pool import Rank
from metalrt.models._decoding.sampling import GREEDY, Sampling

if TYPE_CHECKING:
    from metalrt import Buffer
    from metalrt.models._constraint import Matcher

FinishReason = Literal["stop", "length", "error"]


class TokenLogprob(NamedTuple):
    """A token's log-probability under the model, and those of the best tokens, best first."""

    token: int
    logprob: float
    top: dict[int, float]


class Status(enum.Enum):
    WAITING = enum.auto()  # for pages, or for its caller to take its tokens
    PREFILL = enum.auto()
    DECODING = enum.auto()  # it has a lane, and each round gives it tokens
    FINISHED = enum.auto()  # the caller may not have seen all of its tokens
    ENDED = enum.auto()


@dataclasses.dataclass(eq=False)
class Run:
    """One call of `feed`, `score`, `start` or `generate`.

    Attributes:
        given: The sequence's length before the call.
        first, end: It generates the tokens from `first` on, and before `end`.
        top: How many of the best tokens' log-probabilities it wants, or None for none at all.
        generates: False for `feed` and `score`, which have a `reader` while they run. It is given
            a position and rows of the residual stream, for every position from `wanted` on.
        released: The caller wants no more. Only this is set when an iterator dies, since the
            garbage collector may end one in the middle of a step.
        snapshots: The positions in its prompt that deserve a snapshot, each with its rank.
        cached: How many of its ids were not computed, once that is known.
        stepped_from: From this position on it takes the decode kernels, a few tokens at a time.
    """

    given: int
    first: int
    end: int
    sampling: Sampling = GREEDY
    seed: int = 0
    stops: frozenset[int] = frozenset()
    top: int | None = None
    matcher: "Matcher | None" = None
    generates: bool = True
    reader: "Callable[[int, Buffer], None] | None" = None
    wanted: int = 0

    status: Status = Status.WAITING
    released: bool = False
    reason: FinishReason | None = None
    error: Exception | None = None
    logprobs: list[TokenLogprob] = dataclasses.field(default_factory=list)
    snapshots: dict[int, Rank] = dataclasses.field(default_factory=dict)
    cached: int | None = None
    stepped_from: int = 0


@dataclasses.dataclass(eq=False)
class Request:
    """One sequence. The scheduler writes it, but for what the caller has seen and has let go of.

    Attributes:
        owner: Gives the public object, or None once that has been dropped.
        tokens: The list only grows. A truncation makes a new one.
        shown: The caller has given or seen this many tokens. The rest go when the run ends.
        computed: How many tokens the caches hold. A generated token is computed only by the round
            after it.
        floor: The caches can be rewound to this length, and no further.
        hidden_at: While `computed` has this value, the last token's residual stream is at hand.
        indexed: How many of its pages the prefix cache has been told of.
        arrival: When its last run began, in runs.
        changing: Above zero while it and its caches may disagree.
        failure: What has made it unusable, if anything has.
    """

    slot: int
    owner: Callable[[], object]
    tokens: list[int] = dataclasses.field(default_factory=list)
    shown: int = 0
    computed: int = 0
    floor: int = 0
    hidden_at: int = -1
    pages: list[int] = dataclasses.field(default_factory=list)
    indexed: int = 0
    run: Run = dataclasses.field(
        default_factory=lambda: Run(0, 0, 0, generates=False, status=Status.ENDED)
    )
    arrival: int = 0
    changing: int = 0
    closed: bool = False
    failure: Exception | None = None


class Report(NamedTuple):
    """What a round, or the end of a prompt, gave one sequence. No tokens means a failure.

    Attributes:
        complete: Its constraint allows no further token.
        error: What its constraint raised.
    """

    tokens: list[int]
    logprobs: list[TokenLogprob]
    drafted: int = 0
    complete: bool = False
    error: Exception | None = None


@contextmanager
def changing(*requests: Request) -> Iterator[None]:
    """Marks requests while they change. An exception leaves the marks on, for the recovery."""
    for request in requests:
        request.changing += 1
    yield
    for request in requests:
        request.changing -= 1
