"""Moves the Gated DeltaNet layers of mlx-lm's models onto `gdn_layer`."""

import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from metalrt._batch import Batch
from metalrt.integrations._mlx.arguments import State
from metalrt.integrations._mlx.ops import layer as fused_layer
from metalrt.ops import GDNWeights

# As `a` and `b`, this makes the decay 1 and beta 0, so that a token leaves the state as it was.
_SKIP = -1e4

# From a layer and its input: qkv, z, a and b.
_Projection = Callable[[Any, Any], tuple[Any, Any, Any, Any]]


def _project_qwen3_5(layer: Any, x: Any) -> tuple[Any, Any, Any, Any]:
    z = mx.unflatten(layer.in_proj_z(x), -1, (layer.num_v_heads, layer.head_v_dim))
    return layer.in_proj_qkv(x), z, layer.in_proj_a(x), layer.in_proj_b(x)


def _project_qwen3_next(layer: Any, x: Any) -> tuple[Any, Any, Any, Any]:
    *qkv, z, b, a = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    return mx.concatenate([mx.flatten(part, 2) for part in qkv], axis=-1), z, a, b


_PROJECTIONS: dict[tuple[str, str], _Projection] = {
    ("mlx_lm.models.qwen3_5", "GatedDeltaNet"): _project_qwen3_5,
    ("mlx_lm.models.qwen3_next", "Qwen3NextGatedDeltaNet"): _project_qwen3_next,
}


def _forward(layer: Any, project: _Projection, inputs: Any, mask: Any, cache: Any) -> Any:
    qkv, z, a, b = project(layer, inputs)
    if mask is not None:
        live = mask[..., None]
        qkv, a, b = mx.where(live, qkv, 0), mx.where(live, a, _SKIP), mx.where(live, b, _SKIP)

    # The cache keeps mlx-lm's layouts, [B, W - 1, C] and [B, Hv, V, K].
    rows, _, channels = qkv.shape
    conv_state, state = (None, None) if cache is None else (cache[0], cache[1])
    if conv_state is None:
        conv_state = mx.zeros((rows, layer.conv_kernel_size - 1, channels), qkv.dtype)
    if state is None:
        state = mx.zeros((rows, layer.num_v_heads, layer.head_v_dim, layer.head_k_dim), mx.float32)
    lengths = None if cache is None else cache.lengths
    taps = layer.conv1d.weight.squeeze(-1)
    y, conv_state, state = fused_layer(
        (
            qkv,
            z,
            a,
            b,
            GDNWeights(taps, layer.A_log, layer.dt_bias, layer.norm.weight, layer.norm.eps),
        ),
        State(conv_state, swapped=True),
        State(state, swapped=True),
        None if lengths is None else Batch(lengths=lengths.astype(mx.int32)),
    )
    if cache is not None:
        cache[0], cache[1] = conv_state, state
        cache.advance(inputs.shape[1])
    return layer.out_proj(mx.flatten(y, 2))


@functools.cache
def _patched_class(stock: Any, project: _Projection) -> type:
    def __call__(self: Any, inputs: Any, mask: Any = None, cache: Any = None) -> Any:
        # There is no backward pass, and a sharded layer communicates inside its call.
        if self.training or getattr(self, "sharding_group", None) is not None:
            return stock.__call__(self, inputs, mask, cache)
        return _forward(self, project, inputs, mask, cache)

    return type(stock.__name__, (stock,), {"__call__": __call__, "_metalrt_stock": stock})


def _stock_class(module: Any) -> Any:
    return vars(type(module)).get("_metalrt_stock", type(module))


def patch(model: Any) -> Any:
    """Runs the Gated DeltaNet layers of an mlx-lm Qwen3.5 or Qwen3-Next model on `gdn_layer`.

    It returns the model. Its weights and caches keep their form, and other models are untouched.
    A layer that is sharded or in training mode runs mlx-lm's own code.
    """
    found = False
    for module in model.modules() if hasattr(model, "modules") else ():
        stock = _stock_class(module)
        if project := _PROJECTIONS.get((stock.__module__, stock.__name__)):
            module.__class__ = _patched_class(stock, project)
            found = True
    if not found:
        raise ValueError(
            "patch: model must be an mlx-lm model with Qwen3.5 or Qwen3-Next layers, "
            f"got {type(model).__module__}.{type(model).__name__}"
        )
    return model


def unpatch(model: Any) -> Any:
    """Undoes `patch`, and returns the model."""
    for module in model.modules():
        if _stock_class(module) is not type(module):
            module.__class__ = _stock_class(module)
    return model
