"""What the decoder needs of a drafter, which guesses the tokens that a round then verifies."""

from collections.abc import Sequence
from typing import Protocol

from metalrt import Buffer, ops
from metalrt.models._context import Cache, Context
from metalrt.models._drafters.lookup import LookupDrafter


class DeviceDrafter(Protocol):
    """Guesses inside the round's graph, from the target's residual streams."""

    @property
    def rows(self) -> int:
        """The most that a round verifies: the last token, and the guesses after it."""

    @property
    def stepwise(self) -> bool:
        """Whether each draft has a cost of its own, so that a round asks for just those it needs.

        The depth then follows the measured acceptance. Otherwise it follows a block's confidence.
        """

    @property
    def caches(self) -> Sequence[Cache]:
        """The decoder keeps them beside the target's, in forks and in the prefix cache too."""

    @property
    def target_layers(self) -> Sequence[int]:
        """The layers whose residual streams it observes."""

    def observe(self, tokens: Buffer, features: Buffer, ctx: Context) -> None:
        """Takes in a pass of the target: tokens [B, T], and residual streams [B, T, layers * D]."""

    def propose(
        self, anchors: Buffer, ctx: Context, temperature: Buffer, uniforms: Buffer
    ) -> ops.Draft[Buffer]:
        """Drafts P tokens after each anchor [L], which the target has not run yet.

        `uniforms` is [L, P], where P is rows - 1 unless it is `stepwise`. `ctx` moves no state.
        """


Drafter = LookupDrafter | DeviceDrafter
