"""DFlash and DFlash 2: their settings, tensors and forward pass.

A block is the anchor, which the target has emitted but not yet run, and then mask tokens. It goes
through Qwen3 layers that attend to the block and to a context made of the target's residuals. Row j
then predicts the token at its own position. The embedding and the head are the target's.
"""

import dataclasses
from functools import partial

from metalrt import Buffer, ops
from metalrt.models import _layers as layers
from metalrt.models._checkpoints.random import RandomTensors
from metalrt.models._checkpoints.safetensors import Safetensors, read_settings
from metalrt.models._checkpoints.weights import assemble, check
from metalrt.models._context import Cache, Context
from metalrt.models._layers import FULL, SLIDING, Settings, Sizes, Weights
from metalrt.models._layers.transformer import Sublayer
from metalrt.models._network import Network
from metalrt.models._source import Source, locate
from metalrt.ops._speculation import kernels
from metalrt.ops._speculation.dynamic_conv import dynamic_conv

_VERSIONS = {"DFlashDraftModel": 1, "DFlash2DraftModel": 2}
# A draft would repeat its target's scaling of the embedding or the logits. None is known that does.
_FIXED = {"input_embedding_scale": 1.0, "output_multiplier": 1.0, "final_logit_softcapping": 0.0}
_OWN_KEYS = {"block_size", "mask_token_id", "target_layer_ids", "num_target_layers", *_FIXED}
_OWN_KEYS |= {"conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k", "causal"}
_CANDIDATES = 16  # that the first DFlash samples among


class DraftAttention(layers.Attention):
    """Projects q apart from k and v, since the context has no queries."""

    def _read_projections(
        self, weights: Weights, rows: dict[str, int], bias: bool, norm: Buffer | None
    ) -> None:
        hidden, eps, queries = self.sizes.hidden, self.sizes.eps, rows.pop("q_proj")
        self.q = layers.Linear(weights.matrix(hidden, q_proj=queries), None, norm, eps)
        self.kv = layers.Linear(weights.matrix(hidden, **rows), None, norm, eps)

    def _keys_and_values(self, projected: Buffer) -> tuple[Buffer, Buffer]:
        heads = projected.reshape(*projected.shape[:2], 2, self.sizes.kv_heads, -1)
        return heads[:, :, 0], heads[:, :, 1]

    def heads(self, x: Buffer) -> tuple[Buffer, Buffer, Buffer, None]:
        k, v = self._keys_and_values(self.kv(x))
        return self.q(x).reshape(*x.shape[:2], self.sizes.heads, -1), k, v, None

    def store(self, context: Buffer, norm: Buffer, ctx: Context) -> None:
        k, v = self._keys_and_values(dataclasses.replace(self.kv, norm=norm)(context))
        # k stands in for the queries, which are not read.
        ctx.attend(k, k, v, *self.caches, rope=self.options["rope"], outputs=False)


class Convolved:
    """DFlash 2 puts a dynamic convolution before a sublayer, after its norm, and one after it."""

    def __init__(
        self, own: Settings, s: Sizes, w: Weights, inner: Sublayer, norm: Buffer | None
    ) -> None:
        taps, group = own.size("conv_kernel_size"), own.size("conv_group_size")
        if s.hidden % group:
            own.refuse("conv_group_size", f"divide the {s.hidden} channels")
        self.inner, self.caches, self.norm, self.eps = inner, inner.caches, norm, s.eps
        self.base = w.array("base_kernel", 2, taps, s.hidden)
        # To each row's shifts of those taps, [2, taps, groups].
        self.projection = w.matrix(s.hidden, kernel_projection=2 * taps * s.hidden // group)

    def __call__(self, x: Buffer, ctx: Context, residual: Buffer | None = None) -> Buffer:
        base, normed = self.base, ops.rms_norm(x, self.norm, eps=self.eps)
        delta = ops.linear(normed, self.projection).reshape(*x.shape[:2], *base.shape[:2], -1)
        y = self.inner(dynamic_conv(normed, base[0], delta[:, :, 0]), ctx)
        return dynamic_conv(y, base[1], delta[:, :, 1], residual=residual)


class DFlash:
    """A DFlash checkpoint on its target's device.

    Attributes:
        rows: R, the length of a block: the anchor and R - 1 drafts.
        target_layers: Those after which the target's residuals make the context.
        nbytes: The memory that its weights take.
    """

    nbytes = token_bytes = 0  # the loader counts them
    stepwise = False

    def __init__(self, config: Settings, target: Network, weights: Weights) -> None:
        version, own = _version(config), _own_settings(config, target)
        s = Sizes.read(config.defaults(head_dim=128))
        self.target, self.eps = target, s.eps
        self.rows = own.size("block_size", 16, most=kernels.MAX_ROWS)
        if self.rows < 2:
            own.refuse("block_size", "leave room for a draft")
        self.mask_token = own.size("mask_token_id", least=0, most=target.vocabulary - 1)
        self.target_layers = _target_layers(own, s.layers, target.depth)
        self.merge = weights.matrix(len(self.target_layers) * s.hidden, fc=s.hidden)
        self.context_norm, self.norm = (weights.norm(x, s.hidden) for x in ("hidden_norm", "norm"))

        rotation = layers.Rotation.read(config, weights, s.head_size)
        self.attentions: list[DraftAttention] = []
        self.blocks: list[layers.Block] = []
        for i, (causal, window) in enumerate(_masks(config, s.layers)):
            w, width = weights / "layers" / i, config.size("intermediate_size")
            norms = [w.norm(f"{x}_layernorm", s.hidden) for x in ("input", "post_attention")]
            first, second = norms if version == 1 else (None, None)
            attention = DraftAttention(s, w / "self_attn", rotation, first, head_norms=True)
            attention.options |= {"causal": causal, "window": window}  # it keeps every key
            halves: list[Sublayer] = [attention, layers.MLP(s, w / "mlp", width, second)]
            if version == 2:
                convs = w / "attention_conv", w / "mlp_conv"
                halves = [Convolved(own, s, *x) for x in zip(convs, halves, norms, strict=True)]
            self.attentions.append(attention)
            self.blocks.append(layers.Block(*halves))

        # The first DFlash has a selector of rank 0, so that each row chooses by its logits alone.
        self.projection, self.candidates = None, _CANDIDATES
        self.predecessor = self.successor = self.norm[:0].reshape(target.vocabulary, 0)
        if version == 2:
            w = weights / "candidate_selector"
            rank = own.size("selector_rank", most=kernels.MAX_RANK)
            self.candidates = own.size("selector_top_k", most=kernels.MAX_CANDIDATES)
            self.projection = w.matrix(s.hidden, hidden_projection=rank)
            self.predecessor, self.successor = (
                w.table(f"{x}_codebook.weight", target.vocabulary, rank)
                for x in ("predecessor", "successor")
            )

    @property
    def caches(self) -> list[Cache]:
        return [cache for block in self.blocks for cache in block.caches]

    def observe(self, tokens: Buffer, features: Buffer, ctx: Context) -> None:
        """Stores the context from the pass's start on, given the residuals [B, T, layers * D]."""
        context = ops.linear(features, self.merge)
        for attention in self.attentions:
            attention.store(context, self.context_norm, ctx)

    def hidden(self, anchors: Buffer, ctx: Context) -> Buffer:
        """The block after the final norm, [L, R, D], for anchors [L] at the pass's start.

        Its own keys and values go into the caches too, until `observe` overwrites them.
        """
        device = self.target.device
        masks = [[self.mask_token] * self.rows] * len(anchors)
        tokens = device.array(masks, "int32", storage="local")
        tokens[:, 0].copy_from(anchors)
        x = self.target.embed(tokens)
        for block in self.blocks:
            x = block(x, ctx)
        return ops.rms_norm(x, self.norm, eps=self.eps)

    def propose(
        self,
        anchors: Buffer,
        ctx: Context,
        temperature: Buffer | None = None,
        uniforms: Buffer | None = None,
    ) -> ops.Draft[Buffer]:
        """Drafts the R - 1 tokens after each anchor. `uniforms` is [L, R - 1]."""
        hidden = self.hidden(anchors, ctx)
        return ops.dflash2_select(
            self.target.head(hidden),
            hidden[:, :, :0] if self.projection is None else ops.linear(hidden, self.projection),
            self.predecessor,
            self.successor,
            anchors,
            temperature=temperature,
            uniforms=uniforms,
            candidates=self.candidates,
        )


def load_drafter(source: Source, target: Network, *, quantize: str | None = None) -> DFlash:
    """Every check of the files, and of their fit to the target, comes before any allocation."""
    folder = locate(source, tensors=False)
    if folder.is_file():
        raise ValueError(f"{folder}: a draft must be a folder of safetensors, not a GGUF file")
    config = read_settings(folder)
    build = partial(DFlash, config, target)
    check(build, config, RandomTensors(), target.device)  # before a download of gigabytes
    return assemble(build, config, Safetensors(locate(source)), target.device, quantize)


def _version(config: Settings) -> int:
    version = max((_VERSIONS.get(x, 0) for x in config.items("architectures", str)), default=0)
    if not version:
        config.refuse("architectures", f"name a draft model ({' or '.join(_VERSIONS)})")
    config.choice("model_type", "qwen3")
    return version


def _own_settings(config: Settings, target: Network) -> Settings:
    """Those of DFlash itself, which may stand in `dflash_config` or beside it."""
    nested = config.section("dflash_config")
    for key in sorted(nested.values.keys() - _OWN_KEYS):
        nested.refuse(key, "be absent from dflash_config, since its effect is unknown")
    own = Settings(config.path, config.values | nested.values)
    for key, neutral in _FIXED.items():
        own.choice(key, neutral)
    sizes = {"hidden_size": target.width, "vocab_size": target.vocabulary}
    # Some drafts count one more layer, as their target has with multi-token prediction.
    if own.get("num_target_layers") != target.depth + 1 or "target_layer_ids" not in own:
        sizes["num_target_layers"] = target.depth
    for key, size in sizes.items():
        if own.size(key, size) != size:
            own.refuse(key, f"be the target's, {size}")
    return own


def _masks(config: Settings, count: int) -> list[tuple[bool, int | None]]:
    """Whether each layer is causal, and its window."""
    if config.choice("use_sliding_window", False, True) and "layer_types" not in config:
        config.refuse("layer_types", "say which layers have the sliding window")
    kinds = layers.layer_types(config, (FULL, SLIDING), [FULL] * count)
    # Drafts that are exported for vLLM say it inside dflash_config.
    causal = config.section("dflash_config").choice("causal", None, False, True)
    causal = config.choice("is_causal", causal, False, True)
    return [
        (sliding if causal is None else causal, config.size("sliding_window") if sliding else None)
        for sliding in (kind == SLIDING for kind in kinds)
    ]


def _target_layers(own: Settings, count: int, depth: int) -> tuple[int, ...]:
    """By default there is one for each of the draft's layers, spread evenly."""
    if "target_layer_ids" in own:
        chosen = own.items("target_layer_ids", int)
    elif count == 1:
        chosen = [depth // 2]
    else:
        chosen = [round(1 + i * (depth - 4) / (count - 1)) for i in range(count)]
    if not chosen or not all(0 <= layer < depth for layer in chosen):
        own.refuse("target_layer_ids", f"name some of the target's {depth} layers")
    return tuple(chosen)
