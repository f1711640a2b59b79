"""The ops in the form that MLX needs: nothing is written in place."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import mlx.core as mx

from metalrt import ops
from metalrt._batch import Batch
from metalrt.integrations._mlx.arguments import NewState, State
from metalrt.integrations._mlx.host import call

_Function = TypeVar("_Function", bound=Callable[..., Any])


def stateless(op: _Function) -> _Function:
    """An op that writes only its results, without `out`."""

    @functools.wraps(op)
    def on_mlx(*args: Any, **kwargs: Any) -> Any:
        if "out" in kwargs:
            raise TypeError(f"{op.__name__}: takes no out on MLX, whose kernels write new arrays")
        return call(op, *args, **kwargs)[0]

    signature = inspect.signature(op)
    kept = [parameter for parameter in signature.parameters.values() if parameter.name != "out"]
    vars(on_mlx)["__signature__"] = signature.replace(parameters=kept)
    on_mlx.__module__ = "metalrt.integrations.mlx"
    return cast(_Function, on_mlx)


def _check_states(op: str, first: Any, batch: Any, **states: Any) -> None:
    """A new state holds only what the op writes, so each of its rows must be a sequence's."""
    if getattr(batch, "slots", None) is not None:
        raise ValueError(f"{op}: batch must have no slots on MLX; gather the rows of the state")
    offsets = getattr(batch, "offsets", None)
    expected = getattr(first, "shape", ())[:1] if offsets is None else (len(offsets) - 1,)
    for name, state in states.items():
        if not isinstance(state, mx.array):
            raise TypeError(f"{op}: {name} must be an MLX array, got {type(state).__name__}")
        if expected and state.shape[:1] != expected:
            raise ValueError(
                f"{op}: {name} must have one row for each of {expected[0]} sequences on MLX, "
                f"got shape {list(state.shape)}"
            )


def causal_conv1d(
    x: Any,
    weight: Any,
    state: Any = None,
    *,
    bias: Any = None,
    activation: str | None = "silu",
    batch: Batch | None = None,
    outputs: bool = True,
) -> tuple[Any, Any]:
    """`metalrt.ops.causal_conv1d`, returning (y, the new state). No state gives None for it."""
    options = {"bias": bias, "activation": activation, "batch": batch, "outputs": outputs}
    if state is None:
        _check_states("causal_conv1d", x, batch)
        return call(ops.causal_conv1d, x, weight, **options)[0], None
    _check_states("causal_conv1d", x, batch, state=state)
    return call(ops.causal_conv1d, x, weight, State(state), state_out=NewState(state), **options)


def gated_delta_rule(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    state: Any,
    *,
    scale: float | None = None,
    qk_l2norm: bool = False,
    head_map: str = "grouped",
    method: str = "auto",
    batch: Batch | None = None,
    outputs: bool = True,
) -> tuple[Any, Any]:
    """`metalrt.ops.gated_delta_rule`, returning (o, the new state)."""
    _check_states("gated_delta_rule", q, batch, state=state)
    return call(
        ops.gated_delta_rule,
        *(q, k, v, g, beta, State(state)),
        scale=scale,
        qk_l2norm=qk_l2norm,
        head_map=head_map,
        method=method,
        batch=batch,
        outputs=outputs,
        state_out=NewState(state),
    )


def gdn_layer(
    qkv: Any,
    z: Any,
    a: Any,
    b: Any,
    weights: ops.GDNWeights,
    conv_state: Any,
    state: Any,
    *,
    head_map: str = "grouped",
    batch: Batch | None = None,
    outputs: bool = True,
) -> tuple[Any, Any, Any]:
    """`metalrt.ops.gdn_layer`, returning (y, the new conv state, the new state)."""
    inputs = (qkv, z, a, b, weights)
    return layer(inputs, State(conv_state), State(state), batch, head_map=head_map, outputs=outputs)


def layer(
    inputs: tuple[Any, ...], conv_state: State, state: State, batch: Batch | None, **options: Any
) -> tuple[Any, Any, Any]:
    """`gdn_layer`, on states that may be stored with their last two axes exchanged."""
    _check_states("gdn_layer", inputs[0], batch, conv_state=conv_state.array, state=state.array)
    new = {"conv_state_out": NewState(*conv_state), "state_out": NewState(*state)}
    return call(ops.gdn_layer, *inputs, conv_state, state, batch=batch, **new, **options)
