"""What the decoder and the drafters need of an architecture."""

from collections.abc import Sequence
from typing import Protocol

from metalrt import Buffer, Device
from metalrt.models._context import Cache, Context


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

    @property
    def caches(self) -> Sequence[Cache]:
        """Those that its layers declare, each once."""

    def embed(self, tokens: Buffer) -> Buffer:
        """float32 [..., D] for tokens [...]. A token of -1 is padding."""

    def forward(self, tokens: Buffer, ctx: Context) -> Buffer:
        """The residual stream before the final norm, float32 [B, T, D]."""

    def logits(self, x: Buffer, out: Buffer | None = None) -> Buffer:
        """The final norm and the head: float32 [..., vocabulary] for x [..., D]."""

    def head(self, x: Buffer) -> Buffer:
        """The head alone, for a drafter that has a norm of its own."""
