"""From a folder of safetensors to a drafter on its target's device."""

from pathlib import Path

from metalrt import Buffer, ops
from metalrt.models._checkpoints.assemble import Parts
from metalrt.models._checkpoints.safetensors import read_inventory, read_settings, take_tensor
from metalrt.models._checkpoints.tensors import FLOATS, Checkpoint, Tensor
from metalrt.models._context import Paged
from metalrt.models._drafters.config import CODEBOOKS, DraftConfig, draft_shapes, read_draft_config
from metalrt.models._drafters.dflash import Conv, Drafter, Half, Layer, Selector
from metalrt.models._network import Network
from metalrt.models._source import Source, locate


def load_drafter(source: Source, target: Network, *, quantize: str | None = None) -> Drafter:
    """Every check of the files, and of their fit to the target, comes before any allocation."""
    folder = locate(source, tensors=False)
    if folder.is_file():
        raise ValueError(f"{folder}: a draft must be a folder of safetensors, not a GGUF file")
    config = read_draft_config(read_settings(folder), target)  # before a download of gigabytes
    stack, tensors = config.stack, _read_tensors(locate(source), config)
    parts = Parts(Checkpoint(stack, tensors, frozenset(), {}), target.device, quantize)
    parts.check(str(folder))

    exact = tensors["fc.weight"].format == "F32" and not quantize
    dtype = "float32" if exact else "float16"
    layers = [_layer(parts, config, i, dtype) for i in range(len(stack.layers))]
    context_norm, norm = parts.floats("hidden_norm.weight"), parts.floats("norm.weight")
    if config.rank:
        selector = _selector(parts, config)
    else:
        nothing = norm[:0].reshape(stack.vocabulary, 0)
        selector = Selector(None, nothing, nothing, config.candidates)
    merge = parts.weight("fc")
    return Drafter(
        target=target,
        rows=config.rows,
        target_layers=config.target_layers,
        nbytes=parts.nbytes,
        mask_token=config.mask_token,
        merge=merge,
        context_norm=context_norm,
        layers=layers,
        norm=norm,
        eps=stack.eps,
        selector=selector,
    )


def _read_tensors(folder: Path, config: DraftConfig) -> dict[str, Tensor]:
    inventory, tensors = read_inventory(folder), {}
    for name, shape in draft_shapes(config).items():
        if name in CODEBOOKS:
            # Released checkpoints leave out the suffix that torch gives an embedding.
            stored = f"{name}.weight" if f"{name}.weight" in inventory else name
            tensors[name] = inventory.take(stored, shape, list(FLOATS))
        else:
            tensors[name] = take_tensor(inventory, name, shape)
    inventory.finish()
    return tensors


def _layer(parts: Parts, config: DraftConfig, index: int, dtype: str) -> Layer:
    layer, eps = f"layers.{index}", config.stack.eps
    own = f"{layer}.self_attn"

    def half(norm: str, out: str, conv: str) -> Half:
        taps = None
        if config.taps:
            base = parts.floats(f"{layer}.{conv}.base_kernel")
            taps = Conv(base, parts.weight(f"{layer}.{conv}.kernel_projection"))
        return Half(parts.floats(f"{layer}.{norm}.weight"), eps, parts.weight(out), taps)

    frequencies, scale, interleaved = config.stack.rotation
    q_norm, k_norm = (parts.floats(f"{own}.{x}_norm.weight") for x in "qk")
    entry = (config.stack.kv_heads, config.stack.head_size), dtype
    return Layer(
        mixing=half("input_layernorm", f"{own}.o_proj", "attention_conv"),
        q=parts.weight(f"{own}.q_proj"),
        kv=parts.weight(f"{own}.k_proj", f"{own}.v_proj"),
        rope=ops.Rope(parts.upload(frequencies), interleaved, scale, q_norm, k_norm, eps),
        causal=config.masks[index].causal,
        window=config.masks[index].window,
        feeding=half("post_attention_layernorm", f"{layer}.mlp.down_proj", "mlp_conv"),
        gate=parts.weight(f"{layer}.mlp.gate_proj"),
        up=parts.weight(f"{layer}.mlp.up_proj"),
        head_size=config.stack.head_size,
        caches=(Paged(*entry), Paged(*entry)),
    )


def _selector(parts: Parts, config: DraftConfig) -> Selector:
    device = parts.device

    def codebook(name: str) -> Buffer:
        """In its own dtype, since it is large and only a few of its rows are read."""
        buffer = device.array(parts.tensors[name].read()[0], storage="local")
        parts.nbytes += buffer.nbytes
        return buffer

    projection = parts.weight("candidate_selector.hidden_projection")
    predecessor, successor = map(codebook, CODEBOOKS)
    return Selector(projection, predecessor, successor, config.candidates)
