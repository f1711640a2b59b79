"""The Gated DeltaNet layer of transformers' Qwen3.5 and Qwen3-Next, on `gdn_layer`."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from transformers.cache_utils import Cache, LinearAttentionLayer
from transformers.integrations.accelerate import force_accelerate_hooks

from metalrt.integrations._patches.sequences import KEYWORD, Sequences, of_layer, require, row_ends
from metalrt.integrations._torch import library


class _Inputs(NamedTuple):
    qkv: Tensor
    z: Tensor
    a: Tensor
    b: Tensor


def check(module: Module) -> None:
    activations = {module.activation, getattr(module.norm, "activation", "silu")}
    if others := activations - {"silu", "swish"}:
        raise ValueError(f"patch: Gated DeltaNet layers must use SiLU, got {others.pop()!r}")
    if module.conv1d.bias is not None:
        raise ValueError("patch: Gated DeltaNet layers must have a convolution with no bias")


def _project(module: Module, x: Tensor) -> _Inputs:
    if hasattr(module, "in_proj_qkv"):
        z = module.in_proj_z(x).unflatten(-1, (-1, module.head_v_dim))
        return _Inputs(module.in_proj_qkv(x), z, module.in_proj_a(x), module.in_proj_b(x))
    # Qwen3-Next interleaves its projections by key head.
    *qkv, z, b, a = module.fix_query_key_value_ordering(
        module.in_proj_qkvz(x), module.in_proj_ba(x)
    )
    return _Inputs(torch.cat([part.flatten(2) for part in qkv], -1), z, a, b)


def _run(
    module: Module,
    inputs: _Inputs,
    sequences: Sequences,
    conv_state: Tensor,
    state: Tensor,
    state_out: Tensor | None = None,
) -> Tensor:
    norm, (offsets, lengths, _) = module.norm, sequences
    weights = module.conv1d.weight.squeeze(1), module.A_log, module.dt_bias, norm.weight
    others = (*weights, conv_state, None, state, state_out)
    named = {"lengths": lengths, "eps": norm.variance_epsilon, "gate": "silu"}
    if offsets is None:
        return library.gdn_layer(*inputs, *others, **named)
    joined = [x.flatten(0, 1)[None] for x in inputs]
    y = library.gdn_layer(*joined, *others, offsets=offsets, max_tokens=inputs.z.shape[1], **named)
    return y.view(inputs.z.shape)


def _zero_states(module: Module, qkv: Tensor, count: int) -> tuple[Tensor, Tensor]:
    heads = (count, module.num_v_heads, module.head_k_dim, module.head_v_dim)
    conv_state = qkv.new_zeros((count, qkv.shape[2], module.conv_kernel_size))
    return conv_state, qkv.new_zeros(heads, dtype=torch.float32)


def _may_write_in_place(module: Module, layer: LinearAttentionLayer, qkv: Tensor) -> bool:
    """Whether the cache's own updates would only copy the new states over the old."""
    return bool(
        layer.has_previous_state[0]
        and not layer.record_past
        and type(layer).update_conv_state is LinearAttentionLayer.update_conv_state
        and type(layer).update_recurrent_state is LinearAttentionLayer.update_recurrent_state
        and layer.conv_states[0].shape[-1] == module.conv_kernel_size
        and layer.conv_states[0].dtype in (qkv.dtype, torch.float32)
        and layer.recurrent_states[0].dtype is torch.float32
    )


def _close_gap(layer: LinearAttentionLayer, history: Tensor, qkv: Tensor, lengths: Tensor) -> None:
    """The cache has stored each row's padding between its history and its new inputs."""
    count = min(layer.conv_states[0].shape[2], history.shape[2] + qkv.shape[1])
    newest, lengths = qkv[:, -count:].transpose(1, 2), lengths[:, None, None]
    inputs = torch.cat([history, newest], 2)
    back = torch.arange(count, 0, -1, device=qkv.device)  # from the end
    back = torch.where(back > lengths, back - lengths + newest.shape[2], back)
    columns = (inputs.shape[2] - back).clamp_min(0).expand(-1, inputs.shape[1], -1)
    layer.conv_states[0][..., -count:] = inputs.gather(2, columns)


def _check_croppable(sequences: Sequences, count: int, continues: bool) -> None:
    """`crop` drops equally many inputs from every row, so it cannot pass over padding."""
    message = f"a recording cache takes no padding in the last {count} tokens after a real one"
    _, lengths, order = sequences
    if continues:
        require(torch.ge(lengths, count), message)
    if order is not None:
        places = torch.arange(order.shape[1], device=order.device)
        require((order == places)[:, -count:], message)


def _through_cache(module: Module, inputs: _Inputs, sequences: Sequences, cache: Cache) -> Tensor:
    """Leaves the cache's states alone, and hands it the new ones to store.

    A cache that can roll back keeps the old state, and asks for those after its last few tokens.
    """
    index, width, (rows, tokens, _) = module.layer_idx, module.conv_kernel_size, inputs.qkv.shape
    layer = cache.layers[index]
    if layer.has_previous_state[0]:
        history = layer.conv_states[0][..., -width:].to(inputs.qkv.dtype)
        conv_state = torch.nn.functional.pad(history, (width - history.shape[-1], 0))
        state = layer.recurrent_states[0].float()
    else:
        conv_state, state = _zero_states(module, inputs.qkv, rows)
    lengths = sequences.lengths
    history = None if lengths is None else conv_state.clone()

    kept = getattr(layer, "recurrent_states_to_keep", 0) if layer.record_past else 0
    cuts = [0, *range(max(tokens - kept, 1), tokens), tokens] if kept else [0, tokens]
    if kept and lengths is not None:
        _check_croppable(sequences, min(kept, tokens), layer.has_previous_state[0])
    outputs, states = [], []
    for start, stop in itertools.pairwise(cuts):
        part = _Inputs(*[x[:, start:stop] for x in inputs]) if kept else inputs
        if kept and lengths is not None:
            sequences = row_ends((lengths - (tokens - stop)).clamp(0, stop - start), stop - start)
        states.append(torch.empty_like(state))
        outputs.append(_run(module, part, sequences, conv_state, state, states[-1]))
        state = states[-1]

    cache.update_conv_state(inputs.qkv.transpose(1, 2), index, conv_kernel_size=width)
    cache.update_recurrent_state(states if len(states) > 1 else state, index)
    if history is not None:
        _close_gap(layer, history, inputs.qkv, lengths)
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]


@force_accelerate_hooks(["conv1d", "norm"])  # type: ignore[untyped-decorator]
def _forward(module: Module, x: Tensor, sequences: Sequences, cache: Cache | None) -> Tensor:
    inputs = _project(module, x)
    if cache is None:
        count = x.shape[0] if sequences.offsets is None else sequences.offsets.shape[0] - 1
        y = _run(module, inputs, sequences, *_zero_states(module, inputs.qkv, count))
    elif _may_write_in_place(module, layer := cache.layers[module.layer_idx], inputs.qkv):
        y = _run(module, inputs, sequences, layer.conv_states[0], layer.recurrent_states[0])
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear.add_(x.shape[1])
    else:
        y = _through_cache(module, inputs, sequences, cache)
    return module.out_proj(y.flatten(2))


def forward(
    module: Module,
    hidden_states: Tensor,
    cache: Cache | None = None,
    attention_mask: Tensor | None = None,
    **kwargs: object,
) -> Tensor:
    cache = kwargs.get("cache_params", cache)  # its name in older releases
    sequences = kwargs.get(KEYWORD)
    if not isinstance(sequences, Sequences):
        sequences = of_layer(hidden_states, attention_mask, cache, kwargs)
    if sequences.order is None:
        return _forward(module, hidden_states, sequences, cache)
    order = sequences.order[..., None].expand_as(hidden_states)
    y = _forward(module, hidden_states.gather(1, order), sequences, cache)
    return torch.empty_like(y).scatter_(1, order, y)
