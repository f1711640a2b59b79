"""A draft's settings, and the tensors that follow from them."""

from typing import NamedTuple

from metalrt.models._checkpoints.config import Config, read_config
from metalrt.models._checkpoints.settings import Settings
from metalrt.models._checkpoints.shapes import Shape, shapes
from metalrt.models._network import Network
from metalrt.ops._speculation import kernels

CODEBOOKS = tuple(f"candidate_selector.{x}_codebook" for x in ("predecessor", "successor"))
_VERSIONS = {"DFlashDraftModel": 1, "DFlash2DraftModel": 2}
_KINDS = ("full_attention", "sliding_attention")
# These follow a target that scales its embedding or its logits, and no such target loads.
_FIXED = {"input_embedding_scale": 1.0, "output_multiplier": 1.0, "final_logit_softcapping": 0.0}
_OWN_KEYS = {"block_size", "mask_token_id", "target_layer_ids", "num_target_layers", *_FIXED}
_OWN_KEYS |= {"conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k", "causal"}
_MASK_KEYS = {"is_causal", "layer_types", "use_sliding_window"}
_CANDIDATES = 16  # that the first DFlash samples among


class Mask(NamedTuple):
    causal: bool
    window: int | None


class DraftConfig(NamedTuple):
    """`stack` has the sizes of the Qwen3 layers. The first DFlash has no taps and no rank."""

    stack: Config
    masks: tuple[Mask, ...]
    rows: int
    mask_token: int
    target_layers: tuple[int, ...]
    taps: int = 0
    groups: int = 0
    rank: int = 0
    candidates: int = _CANDIDATES


def read_draft_config(top: Settings, target: Network) -> DraftConfig:
    version = max((_VERSIONS.get(name, 0) for name in top.items("architectures", str)), default=0)
    if not version:
        top.refuse("architectures", f"name a draft model ({' or '.join(_VERSIONS)})")
    top.choice("model_type", "qwen3")
    nested = top.section("dflash_config")
    for key in sorted(nested.values.keys() - _OWN_KEYS):
        nested.refuse(key, "be absent from dflash_config, since its effect is unknown")
    own = Settings(top.path, top.values | nested.values)
    for key, neutral in _FIXED.items():
        own.choice(key, neutral)

    plain = {k: v for k, v in top.values.items() if k not in {"dflash_config", *_MASK_KEYS}}
    stack = read_config(Settings(top.path, plain | {"model_type": "qwen3"}))
    sizes = {"hidden_size": target.width, "vocab_size": target.vocabulary}
    # Some drafts count one more layer, as their target has with multi-token prediction.
    if own.values.get("num_target_layers") != target.depth + 1 or "target_layer_ids" not in own:
        sizes["num_target_layers"] = target.depth
    for key, size in sizes.items():
        if own.size(key, size) != size:
            own.refuse(key, f"be the target's, {size}")
    rows = own.size("block_size", 16, most=kernels.MAX_ROWS)
    if rows < 2:
        own.refuse("block_size", "leave room for a draft")
    mask_token = own.values.get("mask_token_id")
    if type(mask_token) is not int or not 0 <= mask_token < target.vocabulary:
        own.refuse("mask_token_id", f"be a token below {target.vocabulary}")
    count = len(stack.layers)
    config = DraftConfig(
        stack, _masks(top, count), rows, mask_token, _target_layers(own, count, target.depth)
    )
    if version == 1:
        return config
    group = own.size("conv_group_size")
    if stack.width % group:
        own.refuse("conv_group_size", f"divide the {stack.width} channels")
    return config._replace(
        taps=own.size("conv_kernel_size"),
        groups=stack.width // group,
        rank=own.size("selector_rank", most=kernels.MAX_RANK),
        candidates=own.size("selector_top_k", most=kernels.MAX_CANDIDATES),
    )


def _masks(top: Settings, count: int) -> tuple[Mask, ...]:
    if "layer_types" in top:
        kinds = top.items("layer_types", str)
        if len(kinds) != count or not set(kinds) <= set(_KINDS):
            top.refuse("layer_types", f"be {' or '.join(_KINDS)} for each of {count} layers")
    elif top.choice("use_sliding_window", False, True):
        top.refuse("layer_types", "say which layers have the sliding window")
    else:
        kinds = [_KINDS[0]] * count
    # Drafts that are exported for vLLM say it inside dflash_config.
    causal = top.section("dflash_config").choice("causal", None, False, True)
    causal = top.choice("is_causal", causal, False, True)
    return tuple(
        Mask(sliding if causal is None else causal, top.size("sliding_window") if sliding else None)
        for sliding in (kind == "sliding_attention" for kind in kinds)
    )


def _target_layers(own: Settings, count: int, depth: int) -> tuple[int, ...]:
    """By default there is one for each of the draft's layers, spread evenly."""
    if "target_layer_ids" in own:
        layers = own.items("target_layer_ids", int)
    elif count == 1:
        layers = [depth // 2]
    else:
        layers = [round(1 + i * (depth - 4) / (count - 1)) for i in range(count)]
    if not layers or not all(0 <= layer < depth for layer in layers):
        own.refuse("target_layer_ids", f"name some of the target's {depth} layers")
    return tuple(layers)


def draft_shapes(config: DraftConfig) -> dict[str, Shape]:
    width, taps, rank = config.stack.width, config.taps, config.rank
    found = shapes(config.stack._replace(tied=True))
    del found["embed_tokens.weight"]
    found["fc.weight"] = (width, len(config.target_layers) * width)
    found["hidden_norm.weight"] = (width,)
    if rank:
        found["candidate_selector.hidden_projection.weight"] = (rank, width)
        found |= dict.fromkeys(CODEBOOKS, (config.stack.vocabulary, rank))
        for i in range(len(config.masks)):
            for conv in (f"layers.{i}.attention_conv", f"layers.{i}.mlp_conv"):
                found[f"{conv}.base_kernel"] = (2, taps, width)
                found[f"{conv}.kernel_projection.weight"] = (2 * taps * config.groups, width)
    return found
