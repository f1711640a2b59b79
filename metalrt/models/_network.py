"""What the decoder and the drafters need of an architecture."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

from metalrt import Batch, Buffer, Device


def storage(device: Device) -> Literal["shared", "private"]:
    """Where a model's arrays go. On a discrete card, shared storage lies across the bus."""
    return "private" if device.kind == "cuda" else "shared"


class Cache(NamedTuple):
    """One layer's memory of its sequences, in a form that can be copied without knowing the layer.

    Attributes:
        paged: [pages, page_size, ...] each. They start uninitialised.
        states: [slots, ...] each. They start as zeros.
    """

    paged: tuple[Buffer, ...] = ()
    states: tuple[Buffer, ...] = ()


@dataclasses.dataclass(frozen=True)
class Pass:
    """What one forward pass over tokens [B, T] needs besides them.

    Attributes:
        start_pos: int32 [B], the position of each row's first token.
        batch: Its arrays are Buffers, and it has no `offsets`.
        page_table: int32 [slots, pages]. `batch.slots` picks the row.
        caches: One for each layer.
        tap: Is called with each layer's number and the residual stream after it.
        commits: If a list, each recurrent layer appends a function that advances its states over
            this pass's tokens, as far as the `keep` of the Batch that it is given. `batch.keep`
            should then be 0.
    """

    start_pos: Buffer
    batch: Batch
    page_table: Buffer
    caches: Sequence[Cache]
    tap: Callable[[int, Buffer], None] | None = None
    commits: list[Callable[[Batch], object]] | None = None


class Network(Protocol):
    """The weights of a model on a device, and its forward pass.

    Attributes:
        width: D, the length of the residual stream.
        depth: The number of layers.
        context: The number of positions that it was trained for.
        nbytes: The memory that its weights take.
        token_bytes: The part of that which one decoded token reads.
    """

    device: Device
    vocabulary: int
    width: int
    depth: int
    context: int
    nbytes: int
    token_bytes: int

    def new_caches(self, slots: int, pages: int, page_size: int) -> list[Cache]:
        """A cache for each layer."""

    def embed(self, tokens: Buffer) -> Buffer:
        """float32 [..., D] for tokens [...]."""

    def forward(self, tokens: Buffer, step: Pass) -> Buffer:
        """The residual stream before the final norm, float32 [B, T, D]."""

    def logits(self, x: Buffer, out: Buffer | None = None) -> Buffer:
        """The final norm and the head: float32 [..., vocabulary] for x [..., D]."""

    def head(self, x: Buffer) -> Buffer:
        """The head alone, for a drafter that has a norm of its own."""
