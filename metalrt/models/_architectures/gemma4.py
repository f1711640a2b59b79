"""Gemma 4: Gemma 3 with wider heads in its full layers, a norm on v, and a scale on each layer.

One size has experts beside each MLP. E2B and E4B have an embedding for each layer, and their last
layers read the KV caches of earlier ones.
"""

from collections.abc import Mapping, Sequence
from functools import partial

from metalrt import Buffer, ops
from metalrt.models import _layers as layers
from metalrt.models._architectures import gemma3
from metalrt.models._checkpoints.gguf_settings import read_rope
from metalrt.models._context import AttentionOptions
from metalrt.models._layers import FULL, SLIDING
from metalrt.models._layers.attention import in_turn
from metalrt.models._layers.feed_forward import router, stacks
from metalrt.models._layers.transformer import Sublayer

_MAX_HEAD_SIZE = 512
_ROPE = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}


class Attention:
    """With `k_is_v`, the raw keys are the values too. With a `source`, it reads that cache."""

    def __init__(
        self,
        s: layers.Sizes,
        w: layers.Weights,
        rotation: layers.Rotation,
        window: int | None,
        k_is_v: bool,
        source: "Attention | None",
    ) -> None:
        norm, w = w.norm("input_layernorm", s.hidden), w / "self_attn"
        self.sizes, size, keys = s, s.head_size, s.kv_heads * s.head_size
        rows = {"q_proj": s.heads * size, "k_proj": keys} | ({} if k_is_v else {"v_proj": keys})
        w.split("qkv_proj", (sum(rows.values()), s.hidden), **in_turn(rows))
        k_norm = w.norm("k_norm", size) if not source or "k_norm.weight" in w else None
        if source:
            for name in list(rows)[1:]:  # the first releases have these tensors all the same
                if f"{name}.weight" in w:
                    w.tensor(f"{name}.weight", keys, s.hidden)
                del rows[name]
            self.caches: Sequence[layers.Paged] = source.caches
        else:
            dtype = w.cache_dtype(w.tensor("k_proj.weight", keys, s.hidden))
            self.caches = [layers.Paged((s.kv_heads, size), dtype, window) for _ in "kv"]
        self.qkv = layers.Linear(w.matrix(s.hidden, **rows), None, norm, s.eps)
        self.out = layers.Linear(w.matrix(s.heads * size, o_proj=s.hidden))
        gains, turns = (w.norm("q_norm", size), k_norm), w.upload(rotation.frequencies)
        rope = ops.Rope(turns, False, rotation.scale, *gains, s.eps, v_norm=True)
        self.options = AttentionOptions(rope=rope, scale=1)

    def __call__(self, x: Buffer, ctx: layers.Context, residual: Buffer | None = None) -> Buffer:
        s, k, v = self.sizes, None, None
        heads = self.qkv(x).reshape(*x.shape[:2], -1, s.head_size)
        if heads.shape[2] > s.heads:
            k, v = heads[:, :, s.heads : s.heads + s.kv_heads], heads[:, :, -s.kv_heads :]
        y = ctx.attend(heads[:, :, : s.heads], k, v, *self.caches, **self.options)
        return self.out(y.reshape(*x.shape[:2], -1), residual)


class Experts:
    """The sum of the MLP and the experts, each normed. The router has a norm of its own."""

    caches = ()

    def __init__(
        self, config: layers.Settings, s: layers.Sizes, w: layers.Weights, mlp: layers.MLP
    ) -> None:
        count, width = config.size("num_experts"), config.size("moe_intermediate_size")
        self.k, self.eps = config.size("top_k_experts", most=count), s.eps
        self.mlp = gemma3.PostNorm(mlp, w.norm("post_feedforward_layernorm_1", s.hidden), s.eps)
        self.router = router(w, "router.proj", count, s.hidden)
        self.router_norm = w.upload(w.values("router.scale", s.hidden) * s.hidden**-0.5)
        self.scales = w.array("router.per_expert_scale", count)
        self.stacks = stacks(w / "experts", count, self.k, width, s.hidden)
        self.norms = [w.norm(f"{x}_feedforward_layernorm_2", s.hidden) for x in ("pre", "post")]

    def __call__(self, x: Buffer, ctx: layers.Context, residual: Buffer | None = None) -> Buffer:
        route, experts = layers.on(x, ops.route), layers.on(x, ops.experts)
        norm = layers.on(x, ops.rms_norm)
        (before, after), eps = self.norms, self.eps
        chosen = route(x, self.router, k=self.k, scales=self.scales, norm=self.router_norm, eps=eps)
        y = experts(x, chosen, *self.stacks, activation="gelu_tanh", norm=before, eps=eps)
        return norm(y, after, eps=eps, residual=self.mlp(x, ctx, residual))


class LayerInput:
    """The end of a layer of E2B or E4B, which adds the token's embedding for that layer, gated."""

    def __init__(self, s: layers.Sizes, w: layers.Weights, size: int) -> None:
        self.gate = w.matrix(s.hidden, per_layer_input_gate=size)
        self.project = w.matrix(size, per_layer_projection=s.hidden)
        self.gain, self.eps = w.norm("post_per_layer_input_norm", s.hidden), s.eps
        self.scale = w.values("layer_scalar", 1).item()

    def __call__(self, x: Buffer, embedded: Buffer) -> Buffer:
        gated = ops.elementwise(ops.linear(x, self.gate), "gelu_tanh", times=embedded)
        y = ops.linear(gated, self.project)
        return ops.rms_norm(y, self.gain, eps=self.eps, residual=x, scale=self.scale)


class WithLayerInputs(gemma3.Gemma):
    """A layer's input is a row of a second table, plus a projection of the first's."""

    def __init__(
        self,
        config: layers.Settings,
        s: layers.Sizes,
        w: layers.Weights,
        blocks: Sequence[layers.Block],
    ) -> None:
        super().__init__(config, s, w, blocks)
        config.choice("vocab_size_per_layer_input", self.vocabulary)
        size, self.eps = config.size("hidden_size_per_layer_input"), s.eps
        table = w.tensor("embed_tokens_per_layer.weight", self.vocabulary, s.layers * size)
        self.layer_table = w.pack(table, share=0)
        self.project = w.matrix(s.hidden, per_layer_model_projection=s.layers * size)
        self.gain = w.upload(w.values("per_layer_projection_norm.weight", size) * size**-0.5)
        self.storing = len(self.caches) // 2  # layers
        self.inputs = [LayerInput(s, w / "layers" / i, size) for i in range(s.layers)]

    def forward(self, tokens: Buffer, ctx: layers.Context) -> Buffer:
        x, size = self.embed(tokens), len(self.gain)
        mixed = ops.linear(x, self.project)
        rows = ops.embedding(
            tokens, self.layer_table, out=self.device.empty(mixed.shape, storage="local")
        )
        mixed, rows = (y.reshape(*tokens.shape, -1, size) for y in (mixed, rows))
        # (norm(mixed / √D) + √size · rows) / √2, with its factors moved into the norm's arguments
        eps, scale = self.eps * self.width, (size / 2) ** 0.5
        embedded = ops.rms_norm(mixed, self.gain, eps=eps, residual=rows, scale=scale)
        x = self._run(range(self.storing), ctx, x, embedded)
        return ctx._finish(partial(self._run, range(self.storing, self.depth)), x, embedded)

    def _run(self, indices: range, ctx: layers.Context, x: Buffer, embedded: Buffer) -> Buffer:
        for i in indices:
            x = self.inputs[i](self.blocks[i](x, ctx), embedded[:, :, i])
            if ctx.tap:
                ctx.tap(i, x)
        return x


def _layer_sizes(config: layers.Settings, s: layers.Sizes, index: int, kind: str) -> layers.Sizes:
    """The releases have `global_` keys, which transformers rewrites as `per_layer_config`."""
    own, size, heads = config, "head_dim", "num_key_value_heads"
    if "per_layer_config" in config:
        given = config.section("per_layer_config")
        own = given.section(next((x for x in given.values if x.zfill(9) == f"{index:09}"), ""))
        for key in sorted(own.values.keys() - {size, heads}):
            own.refuse(key, "be the same for all layers")
    elif kind == FULL:
        size = "global_head_dim"
        heads = "num_global_key_value_heads" if config.get("attention_k_eq_v") else heads
    size_of_head = own.size(size, s.head_size, most=_MAX_HEAD_SIZE)
    count = own.size(heads, s.kv_heads)
    if s.heads % count:
        own.refuse(heads, f"divide the {s.heads} heads")
    return s._replace(head_size=size_of_head, kv_heads=count)


def build(config: layers.Settings, weights: layers.Weights) -> gemma3.Gemma:
    if config.get("model_type") == "gemma4_unified":
        config = config.defaults(hidden_size_per_layer_input=0, sliding_window=1024)
    config = config.defaults(head_dim=256, global_head_dim=512, tie_word_embeddings=True)
    config = config.defaults(
        hidden_size_per_layer_input=256, sliding_window=512, rope_parameters=_ROPE
    )
    config.choice("use_bidirectional_attention", False, "vision")
    s, blocks = layers.Sizes.read(config), []
    kinds = [*gemma3.layer_kinds(config, s.layers)[:-1], FULL]
    storing = s.layers - config.size("num_kv_shared_layers", 0, least=0, most=s.layers)
    layer_inputs = config.size("hidden_size_per_layer_input", least=0)
    sources: dict[tuple[str, layers.Sizes], Attention] = {}

    for i, kind in enumerate(kinds):
        w, own, shares = weights / "layers" / i, _layer_sizes(config, s, i, kind), i >= storing
        if shares and (kind, own) not in sources:
            config.refuse("num_kv_shared_layers", f"leave a cache for layer {i} to read")
        rotation = gemma3.rotation(config, weights, kind, own.head_size)
        window = config.size("sliding_window") if kind == SLIDING else None
        k_is_v = config.choice("attention_k_eq_v", False, True) and kind == FULL
        source = sources[kind, own] if shares else None
        sources[kind, own] = attention = Attention(own, w, rotation, window, k_is_v, source)

        names = "post_attention", "pre_feedforward", "post_feedforward"
        norms = [w.norm(f"{name}_layernorm", s.hidden) for name in names]
        doubled = config.choice("use_double_wide_mlp", False, True) and shares
        width = config.size("intermediate_size") << doubled
        mlp = layers.MLP(s, w / "mlp", width, norms[1], activation="gelu_tanh")
        sparse = config.choice("enable_moe_block", False, True)
        second: Sublayer = Experts(config, s, w, mlp) if sparse else mlp
        scale = 1 if layer_inputs else w.values("layer_scalar", 1).item()
        first = gemma3.PostNorm(attention, norms[0], s.eps)
        blocks.append(layers.Block(first, gemma3.PostNorm(second, norms[2], s.eps, scale)))
    return (WithLayerInputs if layer_inputs else gemma3.Gemma)(config, s, weights, blocks)


def _from_gguf(own: layers.Settings, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, object]:
    """The sizes without "_swa" are the full layers', whose partial RoPE is in `rope_freqs`."""
    count, slides = own.size("block_count"), own.items("attention.sliding_window_pattern", int)
    wide, size = own.size("attention.key_length"), own.size("attention.key_length_swa")
    own.choice("attention.value_length_swa", size)
    own.choice("rope.dimension_count_swa", size)
    own.choice("rope.dimension_count", wide)
    heads = own.items("attention.head_count_kv", int) * count  # one, or one for each layer
    widths = own.items("feed_forward_length", int)
    each = [
        {"head_dim": size if x else wide, "num_key_value_heads": n}
        for x, n in zip(slides, heads, strict=False)
    ]
    full = f"blk.{next((i for i, x in enumerate(slides) if not x), 0)}"
    return gemma3.windows_from_gguf(own) | {
        "head_dim": size,
        "num_key_value_heads": 1,
        "per_layer_config": {str(i): sizes for i, sizes in enumerate(each)},
        "intermediate_size": min(widths, default=None),
        "use_double_wide_mlp": len(set(widths)) > 1,
        "attention_k_eq_v": not {f"{full}.attn_{x}.weight" for x in ("v", "qkv")} & shapes.keys(),
        "enable_moe_block": bool(own.get("expert_count")),
        "rope_scaling": read_rope(own, 1e6)
        | ({} if "rope_freqs.weight" in shapes else _ROPE[FULL]),
    }


_GGUF = layers.GGUFNames(
    "gemma4",
    keys={
        **gemma3.GGUF.keys,
        "top_k_experts": "expert_used_count",
        "num_kv_shared_layers": "attention.shared_kv_layers",
        "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    },
    tensors={
        **gemma3.GGUF.tensors,
        **{f"experts.{x}_proj": f"ffn_{x}_exps" for x in ("gate", "up", "down", "gate_up")},
        "layer_scalar": "layer_output_scale.weight",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": ("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"),
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
    },
    settings=_from_gguf,
)
GEMMA4 = layers.Architecture(("gemma4", "gemma4_unified"), build, _GGUF)
