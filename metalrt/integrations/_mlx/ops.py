"""The ops in the form that MLX needs: nothing is written in place."""

import functools
import inspect
from collections.abc import Callable

import mlx.core as mx

from metalrt import ops
from metalrt._core.launcher import Delegate
from metalrt._core.sink import capturing
from metalrt._core.values import Values
from metalrt._errors import CaptureError
from metalrt._op import OPS, Op
from metalrt.integrations._mlx import cpu, metal
from metalrt.integrations._mlx.states import State

_Op = Op[tuple[str, ...]]


def uses_metal() -> bool:
    return bool(mx.metal.is_available() and mx.default_device() == mx.gpu)


def _leading(array: object) -> tuple[int, ...]:
    return getattr(array.array if isinstance(array, Values) else array, "shape", ())[:1]


def _declare_states(op: _Op, arrays: list[object], slots: list[tuple[int, int]]) -> None:
    """Gives each state a new array to go to, whose every row the op must therefore write."""
    if arrays[op.names.index("slots")] is not None:
        raise ValueError(
            f"{op.name}: batch must have no slots on MLX; gather the rows of the state"
        )
    offsets = _leading(arrays[op.names.index("offsets")])
    rows = (offsets[0] - 1,) if offsets else _leading(arrays[0])
    for old, new in slots:
        name, given = op.names[old], arrays[old]
        if given is None:
            continue
        state = given if isinstance(given, State) else State(given)
        if not isinstance(state.array, mx.array):
            raise TypeError(f"{op.name}: {name} must be an MLX array, got {type(given).__name__}")
        if rows and state.array.shape[:1] != rows:
            raise ValueError(
                f"{op.name}: {name} must have one row for each of {rows[0]} sequences on MLX, "
                f"got shape {list(state.array.shape)}"
            )
        arrays[old], arrays[new] = state, State(state.array, state.swapped, new=True)


def _on_mlx(function: Callable[..., object], names: tuple[str, ...]) -> Callable[..., object]:
    """A public function, less the arguments that it would write. `names` are its op's slots."""
    states = [(names.index(n[:-4]), slot) for slot, n in enumerate(names) if n.endswith("_out")]
    written = {"out", *(names[new] for _, new in states)}

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> object:
        if refused := written.intersection(kwargs):
            raise TypeError(
                f"{function.__name__}: takes no {min(refused)} on MLX, "
                "whose kernels write new arrays"
            )
        if capturing():
            raise CaptureError(f"{function.__name__}: an op on MLX arrays cannot be captured")
        new_states: list[object] = []

        def run(op: _Op, given: tuple[object, ...], options: tuple[object, ...]) -> object:
            arrays = list(given)
            if states:
                _declare_states(op, arrays, states)
            made = (metal if uses_metal() else cpu).run(op, arrays, options)
            new_states.extend([made.get(new) for _, new in states])
            results = [made.get(slot) for slot in range(len(arrays), len(names))]
            return results[0] if len(results) == 1 else tuple(results)

        result = function(*args, **kwargs, out=Delegate(run))
        return (result, *new_states) if states else result

    signature = inspect.signature(function)
    kept = [parameter for name, parameter in signature.parameters.items() if name not in written]
    if states:
        signature = signature.replace(return_annotation=tuple[mx.array, ...])
        returned = ", ".join(names[old] for old, _ in states)
        call.__doc__ = f"`metalrt.ops.{function.__name__}`, returning (its result, new {returned})."
    vars(call)["__signature__"] = signature.replace(parameters=kept)
    call.__module__ = "metalrt.integrations.mlx"
    return call


OFFERED = {
    name: _on_mlx(getattr(ops, name), op.names) for name, op in sorted(OPS.items()) if op.frameworks
}
