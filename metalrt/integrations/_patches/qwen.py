"""The Gated DeltaNet layer of transformers' Qwen3.5 and Qwen3-Next, on `gdn_layer`."""

import itertools
from typing import Any

import torch
from transformers.cache_utils import LinearAttentionLayer
from transformers.integrations.accelerate import force_accelerate_hooks

from metalrt import ops

_Inputs = tuple[torch.Tensor, ...]  # qkv, z, a and b


def check(module: Any) -> None:
    activations = {module.activation, getattr(module.norm, "activation", "silu")}
    if others := activations - {"silu", "swish"}:
        raise ValueError(f"patch: Gated DeltaNet layers must use SiLU, got {others.pop()!r}")
    if module.conv1d.bias is not None:
        raise ValueError("patch: Gated DeltaNet layers must have a convolution with no bias")


def _project(module: Any, x: torch.Tensor) -> _Inputs:
    if hasattr(module, "in_proj_qkv"):
        z = module.in_proj_z(x).unflatten(-1, (-1, module.head_v_dim))
        return module.in_proj_qkv(x), z, module.in_proj_a(x), module.in_proj_b(x)
    # Qwen3-Next interleaves its projections by key head.
    *qkv, z, b, a = module.fix_query_key_value_ordering(
        module.in_proj_qkvz(x), module.in_proj_ba(x)
    )
    return torch.cat([part.flatten(2) for part in qkv], -1), z, a, b


def _zero_states(module: Any, qkv: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    rows, _, channels = qkv.shape
    heads = (rows, module.num_v_heads, module.head_k_dim, module.head_v_dim)
    conv_state = qkv.new_zeros((rows, channels, module.conv_kernel_size))
    return conv_state, qkv.new_zeros(heads, dtype=torch.float32)


def _may_write_in_place(module: Any, layer: Any) -> bool:
    """Whether the cache's own updates would only copy the new states over the old."""
    return (
        layer.has_previous_state[0]
        and not layer.record_past
        and type(layer).update_conv_state is LinearAttentionLayer.update_conv_state
        and type(layer).update_recurrent_state is LinearAttentionLayer.update_recurrent_state
        and layer.conv_states[0].shape[-1] == module.conv_kernel_size
        and layer.recurrent_states[0].dtype is torch.float32
    )


def _in_place(inputs: _Inputs, weights: ops.GDNWeights, layer: Any) -> torch.Tensor:
    qkv, z, a, b = inputs
    y = ops.gdn_layer(qkv, z, a, b, weights, layer.conv_states[0], layer.recurrent_states[0])
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.add_(qkv.shape[1])
    return y


def _through_cache(
    module: Any, inputs: _Inputs, weights: ops.GDNWeights, cache: Any
) -> torch.Tensor:
    """Leaves the cache's states alone, and hands it the new ones to store.

    A cache that can roll back keeps the old state, and asks for those after its last few tokens.
    """
    index, width, tokens = module.layer_idx, module.conv_kernel_size, inputs[0].shape[1]
    layer = cache.layers[index]
    if layer.has_previous_state[0]:
        history = layer.conv_states[0][..., -width:]
        conv_state = torch.nn.functional.pad(history, (width - history.shape[-1], 0))
        state = layer.recurrent_states[0].float()
    else:
        conv_state, state = _zero_states(module, inputs[0])

    kept = getattr(layer, "recurrent_states_to_keep", 0) if layer.record_past else 0
    outputs, states = [], []
    for start, stop in itertools.pairwise([0, *range(max(tokens - kept, 1), tokens + 1)]):
        qkv, z, a, b = inputs if stop - start == tokens else (x[:, start:stop] for x in inputs)
        states.append(torch.empty_like(state))
        outputs.append(
            ops.gdn_layer(qkv, z, a, b, weights, conv_state, state, state_out=states[-1])
        )
        state = states[-1]

    cache.update_conv_state(inputs[0].transpose(1, 2), index, conv_kernel_size=width)
    cache.update_recurrent_state(states if len(states) > 1 else state, index)
    return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]


@force_accelerate_hooks(["conv1d", "norm"])  # type: ignore[untyped-decorator]
def _forward(module: Any, x: torch.Tensor, cache: Any) -> torch.Tensor:
    inputs, norm = _project(module, x), module.norm
    taps = module.conv1d.weight.squeeze(1)
    weights = ops.GDNWeights(taps, module.A_log, module.dt_bias, norm.weight, norm.variance_epsilon)
    if cache is None:
        qkv, z, a, b = inputs
        y = ops.gdn_layer(qkv, z, a, b, weights, *_zero_states(module, qkv))
    elif _may_write_in_place(module, layer := cache.layers[module.layer_idx]):
        y = _in_place(inputs, weights, layer)
    else:
        y = _through_cache(module, inputs, weights, cache)
    return module.out_proj(y.flatten(2))


def forward(
    module: Any,
    hidden_states: torch.Tensor,
    cache: Any = None,
    attention_mask: torch.Tensor | None = None,
    **kwargs: Any,
) -> torch.Tensor:
    cache = kwargs.pop("cache_params", cache)  # its name in older releases
    if kwargs.get("cu_seq_lens_q") is not None:
        # What packed sequences mean for the cache depends on the kernels that transformers found.
        return type(module).forward(module, hidden_states, cache, attention_mask, **kwargs)
    if attention_mask is not None:
        hidden_states = (hidden_states * attention_mask[:, :, None]).to(hidden_states.dtype)
    return _forward(module, hidden_states, cache)
