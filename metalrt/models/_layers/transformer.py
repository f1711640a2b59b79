"""A stack of blocks between an embedding and a head."""

from collections.abc import Sequence
from typing import Protocol

from metalrt import Buffer, ops
from metalrt.models._checkpoints.settings import Settings
from metalrt.models._checkpoints.weights import Weights
from metalrt.models._context import Cache, Context
from metalrt.models._layers.attention import Attention
from metalrt.models._layers.feed_forward import MLP, Experts
from metalrt.models._layers.linear import Linear
from metalrt.models._layers.rope import context_length
from metalrt.models._layers.sizes import Sizes
from metalrt.models._network import HostInput

_SKIPPED = 256  # tokens of each sequence, with which `_as_last` repays a GPU its extra dispatches


class Sublayer(Protocol):
    """Half of a block, such as `Attention` or `MLP`."""

    @property
    def caches(self) -> Sequence[Cache]: ...

    def __call__(self, x: Buffer, ctx: Context, residual: Buffer | None = None) -> Buffer: ...


class Block:
    """Adds the output of each of its sublayers to the residual stream, in turn."""

    def __init__(self, *sublayers: Sublayer) -> None:
        self.sublayers = sublayers

    @property
    def caches(self) -> Sequence[Cache]:
        return [cache for sublayer in self.sublayers for cache in sublayer.caches]

    def __call__(self, x: Buffer, ctx: Context) -> Buffer:
        for sublayer in self.sublayers:
            x = sublayer(x, ctx, x)
        return x


def _as_last(block: Block, x: Buffer, ctx: Context) -> Buffer:
    """A last block, for a pass in which most tokens need only reach the caches."""
    if type(block) is not Block or [type(s) for s in block.sublayers[1:]] not in ([MLP], [Experts]):
        return block(x, ctx)
    first, last = block.sublayers
    if type(first) is Attention:
        ctx.attend(*first.heads(x)[:3], *first.caches, **first.options | {"outputs": False})
    else:
        x, block = first(x, ctx, x), Block(last)
    return ctx._finish(lambda ctx, x: block(x, ctx), x)


class Transformer:
    """What a builder returns. It reads `embed_tokens`, and `lm_head` unless the two are tied.

    Args:
        norm: The gain of the final norm.
    """

    nbytes = token_bytes = 0  # the loader counts them
    host_input: HostInput | None = None

    def __init__(
        self,
        config: Settings,
        sizes: Sizes,
        weights: Weights,
        blocks: Sequence[Block],
        norm: Buffer | None,
    ) -> None:
        self.device, self.blocks = weights.device, blocks
        self.width, self.depth = sizes.hidden, len(blocks)
        self.vocabulary = config.size("vocab_size")
        self.context = context_length(config)
        tied = config.choice("tie_word_embeddings", False, True) and "lm_head.weight" not in weights
        table = weights.tensor("embed_tokens.weight", self.vocabulary, self.width)
        head = table if tied else weights.tensor("lm_head.weight", *table.shape)
        # Its errors go straight into the logits, so `quantize` spares it, as llama.cpp does.
        self.output = Linear(weights.pack(head, rounding="fine"), None, norm, sizes.eps)
        self.table = self.output.weight if tied else weights.pack(table, share=0)

    @property
    def caches(self) -> list[Cache]:
        return list(dict.fromkeys(cache for block in self.blocks for cache in block.caches))

    def embed(self, tokens: Buffer) -> Buffer:
        """The start of the residual stream, float32 [..., D], for tokens [...]."""
        # Results take their first argument's storage, so every later activation takes this one's.
        x = self.device.empty((*tokens.shape, self.width), storage="local")
        return ops.embedding(tokens, self.table, out=x)

    def forward(self, tokens: Buffer, ctx: Context) -> Buffer:
        """The residual stream before the final norm, for tokens [B, T]."""
        x = self.embed(tokens)
        least = 0 if self.device.kind == "cpu" else _SKIPPED
        skips = ctx._ends is not None and tokens.size >= least * len(ctx._ends[0])
        for i, block in enumerate(self.blocks):
            x = _as_last(block, x, ctx) if skips and i == len(self.blocks) - 1 else block(x, ctx)
            if ctx.tap:
                ctx.tap(i, x)
        return x

    def logits(self, x: Buffer, out: Buffer | None = None) -> Buffer:
        """The final norm and the head. The result must be in `out`, if that is given."""
        return self.output(x, out=out)

    def head(self, x: Buffer) -> Buffer:
        """The head alone, for a drafter that has a norm of its own."""
        return ops.linear(x, self.output.weight)
