"""Moves the Gated DeltaNet layers of mlx-lm's models onto `gdn_layer`."""

import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar, cast

import mlx.core as mx
from mlx import nn

from metalrt._batch import Batch
from metalrt.integrations._mlx.ops import OFFERED
from metalrt.integrations._mlx.states import State
from metalrt.ops import GDNWeights

if TYPE_CHECKING:
    from mlx_lm.models.cache import ArraysCache

_Model = TypeVar("_Model", bound=nn.Module)
_Arrays = tuple[mx.array, ...]
_Projection = Callable[[nn.Module, mx.array], _Arrays]  # from a layer and its input: qkv, z, a, b

_gdn_layer = cast(Callable[..., _Arrays], OFFERED["gdn_layer"])


def _project_qwen3_5(layer: nn.Module, x: mx.array) -> _Arrays:
    z = mx.unflatten(layer.in_proj_z(x), -1, (layer.num_v_heads, layer.head_v_dim))
    return layer.in_proj_qkv(x), z, layer.in_proj_a(x), layer.in_proj_b(x)


def _project_qwen3_next(layer: nn.Module, x: mx.array) -> _Arrays:
    *qkv, z, b, a = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    return mx.concatenate([mx.flatten(part, 2) for part in qkv], axis=-1), z, a, b


_PROJECTIONS: dict[tuple[str, str], _Projection] = {
    ("mlx_lm.models.qwen3_5", "GatedDeltaNet"): _project_qwen3_5,
    ("mlx_lm.models.qwen3_next", "Qwen3NextGatedDeltaNet"): _project_qwen3_next,
}


def _mix(
    layer: nn.Module, inputs: _Arrays, batch: Batch | None, cache: "ArraysCache | None"
) -> mx.array:
    """The cache keeps mlx-lm's layouts, [B, W - 1, C] and [B, Hv, V, K]."""
    rows, tokens, channels = inputs[0].shape
    conv_state, state = (None, None) if cache is None else (cache[0], cache[1])
    if conv_state is None:
        conv_state = mx.zeros((rows, layer.conv_kernel_size - 1, channels), inputs[0].dtype)
    if state is None:
        state = mx.zeros((rows, layer.num_v_heads, layer.head_v_dim, layer.head_k_dim), mx.float32)
    taps, norm = layer.conv1d.weight.squeeze(-1), layer.norm
    weights = GDNWeights(taps, layer.A_log, layer.dt_bias, norm.weight, norm.eps)
    states = State(conv_state, swapped=True), State(state, swapped=True)
    y, conv_state, state = _gdn_layer(*inputs, weights, *states, batch=batch)
    if cache is not None:
        cache[0], cache[1] = conv_state, state
        cache.advance(tokens)
    y = layer.out_proj(mx.flatten(y, 2))
    group = getattr(layer, "sharding_group", None)  # each rank has some of the heads
    return y if group is None else mx.distributed.all_sum(y, group=group)


def _forward(
    layer: nn.Module,
    project: _Projection,
    x: mx.array,
    mask: mx.array | None,
    cache: "ArraysCache | None",
) -> mx.array:
    rows, tokens, _ = x.shape
    if cache is not None and cache.lengths is not None:
        within = mx.arange(tokens) < cache.lengths[:, None]
        mask = within if mask is None else mx.logical_and(mask, within)
    if mask is None:
        return _mix(layer, project(layer, x), None, cache)
    mask = mx.broadcast_to(mask.astype(mx.bool_), (rows, tokens))
    batch = Batch(lengths=mask.sum(-1).astype(mx.int32))
    if tokens == 1:
        return _mix(layer, project(layer, x), batch, cache)
    # Each row's tokens move to its front, so that no padding lies between them and the states.
    order = mx.argsort(mx.arange(tokens) + tokens * ~mask, axis=-1)[..., None]
    y = _mix(layer, project(layer, mx.take_along_axis(x, order, axis=1)), batch, cache)
    return mx.take_along_axis(y, mx.argsort(order, axis=1), axis=1)


def _warn_of_training() -> None:
    warnings.warn(
        "metalrt has no gradients, so a patched layer runs mlx-lm's own code while it is in "
        "training mode; call model.eval()",
        stacklevel=3,
    )


@functools.cache
def _patched_class(stock: type[nn.Module], project: _Projection) -> type:
    def __call__(
        self: nn.Module,
        inputs: mx.array,
        mask: mx.array | None = None,
        cache: "ArraysCache | None" = None,
    ) -> mx.array:
        if self.training:
            _warn_of_training()
            return stock.__call__(self, inputs, mask, cache)
        return _forward(self, project, inputs, mask, cache)

    return type(stock.__name__, (stock,), {"__call__": __call__, "_metalrt_stock": stock})


def _stock_class(module: nn.Module) -> type:
    stock: type = vars(type(module)).get("_metalrt_stock", type(module))
    return stock


def patch(model: _Model) -> _Model:
    """Runs the Gated DeltaNet layers of an mlx-lm Qwen3.5 or Qwen3-Next model on `gdn_layer`.

    It returns the model. Its weights and caches keep their form, and other models are untouched.
    A layer in training mode runs mlx-lm's own code, with a warning.
    """
    patched = []
    for module in model.modules() if hasattr(model, "modules") else ():
        stock = _stock_class(module)
        if project := _PROJECTIONS.get((stock.__module__, stock.__name__)):
            module.__class__ = _patched_class(stock, project)
            patched.append(module)
    if not patched:
        raise ValueError(
            "patch: model must be an mlx-lm model with Qwen3.5 or Qwen3-Next layers, "
            f"got {type(model).__module__}.{type(model).__name__}"
        )
    if any(module.training for module in patched):
        _warn_of_training()
    return model


def unpatch(model: _Model) -> _Model:
    """Undoes `patch`, and returns the model."""
    for module in model.modules():
        if _stock_class(module) is not type(module):
            module.__class__ = _stock_class(module)
    return model
