"""Drafts with a model's own head for multi-token prediction (MTP), as Qwen3.5 has one.

The head is one more layer, with its own KV cache. From a token's embedding and the final hidden
state of the position before, it predicts the next token, and a hidden state for drafting further.
The design is DeepSeek-V3's.

That pair's keys lie at the token's own position, so a cached page depends on no later token.
Position 0 has no such pair, and nothing attends to it.
"""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from metalrt import Buffer, ops
from metalrt.models import _layers as layers
from metalrt.models._checkpoints.safetensors import Safetensors
from metalrt.models._context import BareCaches, Cache, Context
from metalrt.models._layers.conv import CausalConv
from metalrt.models._network import Network
from metalrt.models._source import HEAD_FILES

_MODULES = "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
_GGUF_MODULES = "nextn.eh_proj", "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"
_CANDIDATES = 16  # that a sampled draft is drawn among
_TRIAL = 24  # tokens
_ABSENT = (
    'draft="mtp" needs the multi-token prediction head of a Qwen3.5 or Qwen3-Next, and this '
    'checkpoint has none. Many conversions drop it: use one that kept it, or draft="lookup"'
)

MakeBlock = Callable[[layers.Weights], layers.Block]


def _in_last_block(sizes: layers.Sizes, weights: layers.Weights) -> bool:
    """Whether the head is one more block, as in GGUF. Ollama's first files keep its own names."""
    return f"layers.{sizes.layers}.{_GGUF_MODULES[0]}.weight" in weights


class Head:
    """The head's own weights. The embedding and the output matrix are the model's."""

    nbytes = token_bytes = 0  # the loader counts them

    def __init__(self, s: layers.Sizes, block: MakeBlock, offset: float, w: layers.Weights) -> None:
        w, self.eps = w.with_gain_offset(offset), s.eps
        if is_block := _in_last_block(s, w):
            w = layer = w / "layers" / s.layers
        else:
            w = w if "fc.weight" in w else w / "mtp"  # a file of its own may have no prefix
            layer = w / "layers" / 0
        merge, *norms = _GGUF_MODULES if is_block else _MODULES
        self.merge = w.matrix(2 * s.hidden, **{merge: s.hidden})
        self.token_norm, self.hidden_norm, self.norm = (w.norm(x, s.hidden) for x in norms)
        self.block = block(layer)
        self.attention = cast(layers.Attention, self.block.sublayers[0])
        self.attention.options["first_key"] = 1
        # A convolution with these taps gives each token the hidden state of the one before.
        self.previous = CausalConv(w.upload(np.tile([1, 0], (s.hidden, 1))))


class Predicting(layers.Transformer):
    """A transformer whose checkpoint may have a head, which is loaded on first use.

    Args:
        block: Makes the head's layer, whose first sublayer is an `Attention`.
    """

    def __init__(
        self,
        config: layers.Settings,
        sizes: layers.Sizes,
        weights: layers.Weights,
        blocks: Sequence[layers.Block],
        norm: Buffer | None,
        block: MakeBlock,
    ) -> None:
        super().__init__(config, sizes, weights, blocks, norm)
        is_block = _in_last_block(sizes, weights)
        inside = is_block or "mtp.fc.weight" in weights or weights.container == "random"
        # Ollama adds the 1 to the gains under those names only as it loads them.
        offset = not is_block if weights.container == "gguf" else weights.gain_offset
        # Beside MLX's weights, the head's gains may have had their 1 added or not.
        is_mlx = weights.container == "safetensors" and not weights.gain_offset
        self._readings = [
            weights.later(functools.partial(Head, sizes, block, x), None if inside else _beside)
            for x in ((0, 1) if is_mlx else (offset,))
        ]

    @functools.cached_property
    def prediction_head(self) -> Head:
        """No file says which reading is right, so that which predicts the model best is kept."""
        heads = [read() for read in self._readings]
        best = heads[int(np.argmin(_losses(self, heads)))] if heads[1:] else heads[0]
        self._readings = []  # which closes the files
        return best


def _beside(checkpoint: Path) -> Safetensors:
    for path in (checkpoint / name for name in HEAD_FILES):
        if path.is_file():
            return Safetensors(checkpoint, [path])
    raise ValueError(f"{checkpoint}: {_ABSENT}")


class MTP:
    """A `DeviceDrafter`, which runs the head once for each draft."""

    rows, stepwise = 4, True

    def __init__(self, target: layers.Transformer, head: Head) -> None:
        self.target, self.head, self.target_layers = target, head, (target.depth - 1,)
        self.caches: list[Cache] = [*head.block.caches, *head.previous.caches]

    def _merged(self, tokens: Buffer, hidden: Buffer) -> Buffer:
        head, shape = self.head, (*tokens.shape, 2, self.target.width)
        pair = self.target.device.empty(shape, storage="local")
        ops.rms_norm(self.target.embed(tokens), head.token_norm, eps=head.eps, out=pair[:, :, 0])
        ops.rms_norm(hidden, head.hidden_norm, eps=head.eps, out=pair[:, :, 1])
        return ops.linear(pair.reshape(*tokens.shape, -1), head.merge)

    def _before(self, features: Buffer, ctx: Context) -> Buffer:
        """For each token, the target's hidden state at the position before, after its last norm."""
        hidden = ops.rms_norm(features, self.target.output.norm, eps=self.head.eps)
        return self.head.previous(hidden, ctx)

    def _step(self, tokens: Buffer, hidden: Buffer, ctx: Context) -> Buffer:
        x = self.head.block(self._merged(tokens, hidden), ctx)
        return ops.rms_norm(x, self.head.norm, eps=self.head.eps)

    def observe(self, tokens: Buffer, features: Buffer, ctx: Context) -> None:
        """Stores the tokens' keys and values, over any that were made from drafted states."""
        attention = self.head.attention
        q, k, v, _ = attention.heads(self._merged(tokens, self._before(features, ctx)))
        ctx.attend(q, k, v, *attention.caches, rope=attention.options["rope"], outputs=False)

    def propose(
        self, anchors: Buffer, ctx: Context, temperature: Buffer, uniforms: Buffer
    ) -> ops.Draft[Buffer]:
        target, (lanes, depth) = self.target, uniforms.shape
        lists = lanes, depth, _CANDIDATES
        kinds = (lists[:2], "int32"), (lists, "int32"), (lists, "float32"), (lists[:2], "float32")
        arrays = [target.device.empty(*kind, storage="local") for kind in kinds]
        # The pass keeps no token, so any finite input reads the last hidden state.
        hidden = self.head.previous(self.head.norm._broadcast((lanes, 1, target.width)), ctx)
        tokens, no_codebook = anchors[:, None], self.head.norm[:0].reshape(target.vocabulary, 0)
        for i, at in enumerate(ctx._onwards(depth)):
            hidden = self._step(tokens, hidden, at)
            # DFlash's selector draws from these logits alone if it has rank 0. It skips row 0.
            logits = target.head(hidden)._broadcast((lanes, 2, target.vocabulary))
            tokens = ops.dflash2_select(
                logits,
                logits[:, :, :0],
                no_codebook,
                no_codebook,
                tokens[:, 0],
                temperature=temperature,
                uniforms=uniforms[:, i : i + 1],
                candidates=_CANDIDATES,
                out=ops.Draft(*(array[:, i : i + 1] for array in arrays)),
            ).tokens
        return ops.Draft(*arrays)


def _losses(target: layers.Transformer, heads: Sequence[Head]) -> list[float]:
    """Each head's cross-entropy against the model, over a few tokens that the model samples."""
    dev, rng = target.device, np.random.default_rng(0)
    own = BareCaches(dev, target.caches, _TRIAL)
    features = dev.empty((1, _TRIAL, target.width), storage="local")
    tokens, rows = [0], []
    for i in range(_TRIAL):
        features[:, i : i + 1].copy_from(target.forward(own.ints([tokens[-1:]]), own.at(i)))
        rows.append(np.array(target.logits(features[0, i : i + 1]))[0])
        tokens.append(int(np.argmax(rows[-1] + rng.gumbel(size=target.vocabulary))))

    def log_softmax(logits: np.ndarray) -> np.ndarray:
        return np.asarray(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))[1:]

    chances, losses = np.exp(log_softmax(np.array(rows))), []
    for drafter in (MTP(target, head) for head in heads):
        ctx = BareCaches(dev, drafter.caches, _TRIAL).at(0)
        hidden = drafter._step(own.ints([tokens[:-1]]), drafter._before(features, ctx), ctx)
        losses.append(-float((chances * log_softmax(np.array(target.head(hidden))[0])).sum()))
    return losses


def open_head(target: Network) -> MTP:
    if not isinstance(target, Predicting):
        raise ValueError(_ABSENT)
    return MTP(target, target.prediction_head)
