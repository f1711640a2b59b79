"""What the decoder and the drafters need of an architecture."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from metalrt import Buffer, Device
from metalrt.models._context import Cache, Context


class HostInput(Protocol):
    """An input that only the host can make from the tokens, such as rows of a table on disk.

    The host must know a pass's tokens before the pass starts, so no round is queued ahead.

    Attributes:
        history: How many tokens before its own a token's input depends on.
        width: The length of that input.
    """

    history: int
    width: int

    def __call__(self, windows: np.ndarray) -> np.ndarray:
        """float32 [N, width] for the last tokens of [N, history + 1], where -1 is no token."""


class Network(Protocol):
    """The weights of a model on a device, and its forward pass.

    Attributes:
        width: D, the length of the residual stream.
        depth: The number of layers.
        context: The number of positions that it was trained for.
        nbytes: The memory that its weights take.
        token_bytes: The part of that which one decoded token reads.
        host_input: If set, `forward` finds what it makes in `ctx.from_host`.
    """

    device: Device
    vocabulary: int
    width: int
    depth: int
    context: int
    nbytes: int
    token_bytes: int
    host_input: HostInput | None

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
