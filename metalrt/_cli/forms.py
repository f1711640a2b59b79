"""Times each form of a call where, with no Mac to measure, a planner has had to guess."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np

from metalrt import Batch, Buffer, Device, MetalRTError, ops
from metalrt._cli.runs import best_seconds

# The sizes of a model of some billions of weights.
_WIDTH, _HEADS, _TOKENS = 4096, 32, 512
_HEAD_SIZE = 128
_WINDOWS = (4, 8, 16)
_LARGE_HEADS = {"27B": (24, 4), "35B": (16, 2)}  # of Qwen3.5, twice _HEAD_SIZE long

_Call = Callable[[], object]


@dataclasses.dataclass
class Form:
    """One that this GPU refuses has a `fault` and no time, and spares the rest of the report."""

    name: str
    kernels: list[str]
    seconds: float | None
    fault: str | None = None


@dataclasses.dataclass
class Choice:
    """The first form is the planner's own."""

    case: str
    forms: list[Form]


def _random(dev: Device, *shape: int) -> Buffer:
    return dev.array(np.random.default_rng(0).standard_normal(shape, np.float32))


def _linear(dev: Device, rows: int) -> _Call:
    values = np.broadcast_to(np.linspace(-1, 1, _WIDTH, dtype=np.float32), (_WIDTH, _WIDTH))
    weight = ops.Weight.from_array(values, device=dev, quantize="Q4_0")
    return functools.partial(ops.linear, _random(dev, rows, _WIDTH), weight)


def _attention(dev: Device, rows: int) -> _Call:
    keys, kv_heads = 8 * _TOKENS, max(_HEADS // 4, 1)
    q, kv = (_random(dev, 1, rows, heads, _HEAD_SIZE) for heads in (_HEADS, kv_heads))
    key_cache, value_cache = (dev.zeros((1, keys, kv_heads, _HEAD_SIZE), "float16") for _ in "kv")
    return lambda: ops.attention(q, kv, kv, key_cache, value_cache, [keys - rows])


def _token(dev: Device, heads: tuple[int, int], room: int) -> _Call:
    """One token of a large model. With `room` for a second, it is planned as a window of drafts."""
    keys, size = 8 * _TOKENS, 2 * _HEAD_SIZE
    q, kv = (_random(dev, 1, room, count, size) for count in heads)
    key_cache, value_cache = (dev.zeros((1, keys, heads[1], size), "float16") for _ in "kv")
    batch = Batch(lengths=[1])
    return lambda: ops.attention(q, kv, kv, key_cache, value_cache, [keys - 1], batch=batch)


def _delta(dev: Device, rows: int, method: Literal["auto", "chunked", "recurrent"]) -> _Call:
    qkv = _random(dev, 1, rows, _HEADS, _HEAD_SIZE)
    g, beta = (dev.array(np.full((1, rows, _HEADS), x, np.float32)) for x in (-0.1, 0.5))
    state = dev.zeros((1, _HEADS, _HEAD_SIZE, _HEAD_SIZE))
    return lambda: ops.gated_delta_rule(
        qkv, qkv, qkv, g, beta, state, qk_l2norm=True, method=method
    )


def _time(name: str, dev: Device, call: _Call) -> Form:
    try:
        with dev.capture() as graph:
            call()
        seconds = best_seconds(graph)
    except MetalRTError as error:
        return Form(name, [], None, str(error))
    return Form(name, [kernel for stage in graph._stage_names() for kernel in stage], seconds)


def time_choices(dev: Device) -> Iterator[Choice]:
    """The other forms are those that the planners give to a GPU with other facts."""
    target = dev._registry.target
    plain, small, large = (Device(dev.kind) for _ in range(3))
    plain._registry.target = target._replace(has_matrix=False)
    small._registry.target = target._replace(cores=max(target.cores // 4, 1))
    large._registry.target = target._replace(cores=target.cores * 2)
    sizes = {f"as if on {d._registry.target.cores} cores": d for d in (small, large)}

    cases = {
        f"linear, Q4_0, {_WIDTH} x {_WIDTH}": _linear,
        f"attention, {_HEADS} heads, {8 * _TOKENS} keys": _attention,
    }
    for case, make in cases.items():
        for rows in (1, *_WINDOWS, _TOKENS):
            devices = {"as planned": dev, **(sizes if rows == 1 else {"no matrix units": plain})}
            forms = [_time(name, d, make(d, rows)) for name, d in devices.items()]
            yield Choice(f"{case}, T = {rows}", forms)
    for model, heads in _LARGE_HEADS.items():
        ways = {"as planned": (dev, 1), "vector": (plain, 1), "matrices": (dev, 2)}
        forms = [_time(name, d, _token(d, heads, room)) for name, (d, room) in ways.items()]
        yield Choice(f"attention, a token of the {model}, {8 * _TOKENS} keys", forms)
    for rows in (_TOKENS // 8, _TOKENS):
        forms = [_time("as planned", dev, _delta(dev, rows, "auto"))]
        if target.has_matrix:
            forms.append(_time("chunked", dev, _delta(dev, rows, "chunked")))
        forms.append(_time("recurrent", dev, _delta(dev, rows, "recurrent")))
        yield Choice(f"gated_delta_rule, {_HEADS} heads, T = {rows}", forms)
