"""Gated DeltaNet on a GPU, against flash-linear-attention on CUDA and MLX on a Mac.

Calls take the states in turn, as a model's layers do, so that each comes from memory.
"""

import functools
import itertools

import numpy as np

from benchmarks.harness import Case, Row, Timed, assert_close, compare
from metalrt import Batch, ops, reference
from metalrt._cases import map_arrays
from metalrt.ops._gdn.inputs import Heads, conv_inputs, layer_inputs, rule_inputs

_KEY_HEADS = 16
_PAST_THE_CACHE = 192 << 20  # bytes
_MOST_TURNS = 128
_CHECKED_TOKENS = 48  # the reference is slow, and the ops are causal
_SEVERAL = (tuple, list)
_PEER_TOLERANCE = 2e-2  # the peers round their intermediates to 16 bits


def _swapped(array):
    return np.ascontiguousarray(array.swapaxes(-1, -2))


class _Rotating(Case):
    """Checks the first tokens of the last sequence against `expected`."""

    def rotate(self, reused_bytes):
        self.turns = min(_MOST_TURNS, -(-_PAST_THE_CACHE // reused_bytes))
        self.footprint = self.bytes + (self.turns - 1) * reused_bytes

    @staticmethod
    def sample(array):
        return array[-1:, :_CHECKED_TOKENS]

    def copies(self, array, swapped=False):
        """A Buffer for each turn, perhaps with its last two axes swapped in memory."""
        source = _swapped(array) if swapped else array
        buffers = [self.put(source) for _ in range(self.turns)]
        return [buffer.swapaxes(-1, -2) for buffer in buffers] if swapped else buffers

    def timed(self, step, turns, limit, framework="metalrt"):
        """`step` takes the arrays of one turn. It returns the output, alone or before new states.

        New states are kept, as a model keeps them, or every turn would write the same memory.
        """

        def in_turn():
            return [x for x in itertools.starmap(step, turns) if type(x) in _SEVERAL]

        def verify():
            result = step(*turns[0])
            output = result[0] if type(result) in _SEVERAL else result
            assert_close(self.sample(output), self.expected, limit)

        return Timed(in_turn, verify, framework, len(turns))

    def peer(self, step, arrays, framework):
        convert = self.mlx_array if framework == "mlx" else self.torch_tensor
        turns = [tuple(map(convert, arrays)) for _ in range(self.turns)]
        return self.timed(step, turns, _PEER_TOLERANCE, framework)


def _limit(dtype, tokens):
    return 1e-5 if dtype == "float32" else 5e-3 if tokens <= 16 else 1e-2


def _mlx_rule(q, k, v, g, beta, state):
    import mlx.core as mx
    from mlx_lm.models.gated_delta import gated_delta_kernel

    size = k.shape[-1]
    q, k = (mx.fast.rms_norm(x, None, 1e-6 / size) for x in (q, k))
    return gated_delta_kernel(q / size, k * size**-0.5, v, mx.exp(g), beta, state)


def _mlx_conv(x, weight, history):
    """`history` is [B, W - 1, C], and `weight` [C, W, 1]."""
    import mlx.core as mx
    from mlx import nn

    inputs = mx.concatenate([history, x], axis=1)
    return nn.silu(mx.conv1d(inputs, weight, groups=len(weight))), inputs[:, x.shape[1] :]


def _fla_conv(x, weight, state):
    from fla.modules.causal_conv1d import causal_conv1d, causal_conv1d_update

    if x.shape[1] == 1:
        return causal_conv1d_update(x, state, weight=weight, activation="silu")[0]
    options = {"initial_state": state, "output_final_state": True, "activation": "silu"}
    return causal_conv1d(x, weight, **options)[0]


def _fla_rule(tokens, **options):
    from fla.ops import gated_delta_rule as fla

    rule = fla.chunk_gated_delta_rule if tokens > 64 else fla.fused_recurrent_gated_delta_rule
    return functools.partial(rule, output_final_state=True, use_qk_l2norm_in_kernel=True, **options)


class Recurrence(_Rotating):
    def __init__(
        self, dev, rows=1, tokens=1, heads=32, dim=128, dtype="bfloat16", swapped=False, slots=False
    ):
        super().__init__(dev)
        shape = Heads(_KEY_HEADS, heads, dim, dim)
        *self.inputs, self.state = rule_inputs(self.rng, (rows, tokens), shape, dtype)
        self.tokens, self.swapped, self.limit = tokens, swapped, _limit(dtype, tokens)
        self.batch = Batch(slots=self.put(np.arange(rows, dtype=np.int32))) if slots else None
        self.bytes = 2 * self.state.nbytes + sum(x.nbytes for x in (*self.inputs, self.inputs[2]))
        self.flops, self.matrix = 6 * tokens * self.state.size, tokens > 16 and dtype != "float32"
        self.rotate(self.state.nbytes if tokens <= 16 else _PAST_THE_CACHE)
        self.expected = reference.gated_delta_rule(
            *map(self.sample, self.inputs), self.state[-1:].copy(), qk_l2norm=True
        )

    def metalrt(self):
        q, k, v, g, beta, o = map(self.put, (*self.inputs, self.inputs[2]))
        rule, batch = ops.gated_delta_rule, self.batch

        def step(state):
            return rule(q, k, v, g, beta, state, qk_l2norm=True, batch=batch, out=o)

        return self.timed(step, list(zip(self.copies(self.state, self.swapped))), self.limit)

    def fla(self):
        rule = _fla_rule(self.tokens, state_v_first=self.swapped)
        q, k, v, g, beta = map(self.torch_tensor, self.inputs)

        def step(state):
            return rule(q, k, v, g=g, beta=beta, initial_state=state)

        return self.peer(step, [_swapped(self.state) if self.swapped else self.state], "torch")

    def mlx(self):
        step = functools.partial(_mlx_rule, *map(self.mlx_array, self.inputs))
        return self.peer(step, [_swapped(self.state)], "mlx")


class Layer(_Rotating):
    def __init__(self, dev, rows=1, tokens=1, heads=32, swapped=False, matrix_dtype=None):
        """With `matrix_dtype` the inputs are float32, as a model's are."""
        super().__init__(dev)
        self.options = {"matrix_dtype": matrix_dtype}
        dtype = "float32" if matrix_dtype else "bfloat16"
        self.shape = Heads(_KEY_HEADS, heads, 128, 128)
        *self.inputs, self.weights, self.history, self.state = layer_inputs(
            self.rng, (rows, tokens), self.shape, dtype, history=3 if swapped else 4
        )
        self.tokens, self.swapped = tokens, swapped
        arrays = (*self.inputs, self.inputs[1], *2 * (self.history, self.state))
        self.bytes = sum(x.nbytes for x in arrays)
        self.rotate(self.state.nbytes if tokens <= 16 else _PAST_THE_CACHE)
        states = (self.history[-1:].copy(), self.state[-1:].copy())
        self.expected = reference.gdn_layer(*map(self.sample, self.inputs), self.weights, *states)

    def heads_of(self, mixed):
        keys = self.shape.key_heads * self.shape.key_dim
        parts = mixed[..., :keys], mixed[..., keys : 2 * keys], mixed[..., 2 * keys :]
        return (part.reshape(*mixed.shape[:2], -1, self.shape.key_dim) for part in parts)

    def metalrt(self):
        """Each call writes over the v of the next one's input, so that no two can overlap."""
        qkv, z, a, b = map(self.put, self.inputs)
        weights, layer = map_arrays(self.put, self.weights), ops.gdn_layer
        other = self.put(self.inputs[0])
        links = [(x, [*self.heads_of(y)][2]) for x, y in ((qkv, other), (other, qkv))]

        def step(link, history, state):
            return layer(link[0], z, a, b, weights, history, state, out=link[1], **self.options)

        states = (self.copies(x, self.swapped) for x in (self.history, self.state))
        turns = list(zip(itertools.cycle(links), *states))
        return self.timed(step, turns, _limit("bfloat16", self.tokens))

    def fla(self):
        from fla.modules.norm.fused_norm_gate import rms_norm_gated

        qkv, z, a, b = map(self.torch_tensor, self.inputs)
        weights = map_arrays(self.torch_tensor, self.weights)
        gating = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
        rule = _fla_rule(self.tokens, A_log=weights.a_log, dt_bias=weights.dt_bias, **gating)

        def step(history, state):
            mixed = _fla_conv(qkv, weights.conv, history)
            o, state = rule(*self.heads_of(mixed), g=a, beta=b, initial_state=state)
            return rms_norm_gated(o, z, weights.norm, None, eps=weights.eps), state

        return self.peer(step, [self.history, self.state], "torch")

    def mlx(self):
        import mlx.core as mx
        from mlx import nn
        from mlx_lm.models.gated_delta import gated_delta_update

        qkv, z, a, b = map(self.mlx_array, self.inputs)
        weights = map_arrays(self.mlx_array, self.weights)
        size = self.shape.key_dim

        def step(history, state):
            mixed, history = _mlx_conv(qkv, weights.conv[..., None], history)
            q, k, v = self.heads_of(mixed)
            q, k = (mx.fast.rms_norm(x, None, 1e-6 / size) for x in (q, k))
            gates = a, b, weights.a_log, weights.dt_bias
            o, state = gated_delta_update(q / size, k * size**-0.5, v, *gates, state)
            return mx.fast.rms_norm(o, weights.norm, weights.eps) * nn.silu(z), history, state

        return self.peer(step, [_swapped(self.history[..., -3:]), _swapped(self.state)], "mlx")


class Conv(_Rotating):
    def __init__(self, dev, rows=1, tokens=1, channels=8192, dtype="bfloat16", swapped=False):
        super().__init__(dev)
        self.x, self.weight, self.state = conv_inputs(self.rng, (rows, tokens, channels), dtype)
        self.swapped, self.limit = swapped, _limit(dtype, 1)
        self.bytes = 2 * self.x.nbytes + self.weight.nbytes + 2 * self.state.nbytes
        self.rotate(2 * self.x.nbytes + self.state.nbytes)
        state = self.state[-1:].copy()
        self.expected = reference.causal_conv1d(self.sample(self.x), self.weight, state)

    def metalrt(self):
        weight, y, conv = (
            self.put(self.weight),
            self.copies(self.x, self.swapped)[0],
            ops.causal_conv1d,
        )
        turns = zip(self.copies(self.x, self.swapped), self.copies(self.state), strict=True)
        return self.timed(lambda x, state: conv(x, weight, state, out=y), list(turns), self.limit)

    def fla(self):
        weight = self.torch_tensor(self.weight)
        return self.peer(lambda x, s: _fla_conv(x, weight, s), [self.x, self.state], "torch")

    def mlx(self):
        weight = self.mlx_array(self.weight[..., None])
        arrays = [self.x, _swapped(self.state[..., 1:])]
        return self.peer(lambda x, history: _mlx_conv(x, weight, history), arrays, "mlx")


def _row(name, target=None, whole_call=False, **shape):
    return Row(name, shape, cuda={"fla": target}, metal={"mlx": None}, whole_call=whole_call)


def _alone(name, **shape):
    """FLA tunes its kernels anew for most shapes, which takes far longer than the row itself."""
    return Row(name, shape, cuda={}, metal={"mlx": None})


test_recurrence = compare(
    Recurrence,
    _row("Recurrence step, whole call", 30, whole_call=True),
    _row("Recurrence step", 1.1),
    *(_row(f"Recurrence step, Hv {heads}", heads=heads) for heads in (16, 48, 64)),
    _row("Recurrence step, [V, K] state", swapped=True),
    Row("Recurrence step, K = V = 127", {"dim": 127}, cuda={"fla": None}, metal={}),
    _row("Recurrence step, B = 64", 0.97, rows=64),
    _row("Recurrence step, B = 64, [V, K] state, slots", rows=64, swapped=True, slots=True),
    _row("Recurrence, T = 8", 1.3, tokens=8),
    _row("Recurrence, T = 8, B = 16", rows=16, tokens=8),
    _row("Recurrence, T = 2048", 0.5, tokens=2048),
    *(_alone(f"Recurrence, T = 2048, Hv {heads}", tokens=2048, heads=heads) for heads in (16, 64)),
    _alone("Recurrence, T = 2049, [V, K] state", tokens=2049, swapped=True),
    _row("Recurrence, T = 2048, float16", 1, tokens=2048, dtype="float16"),
    _alone("Recurrence, T = 2048, float32", tokens=2048, dtype="float32"),
)

test_layer = compare(
    Layer,
    _row("Layer step", 1.5),
    _row("Layer step, B = 64", rows=64),
    _alone("Layer step, MLX's state layouts", swapped=True),
    *(_alone(f"Layer step, Hv {heads}", heads=heads) for heads in (16, 64)),
    _alone("Layer, T = 8", tokens=8),
    _row("Layer, T = 2048", tokens=2048),
    _alone("Layer, T = 512, float32 with float16 matrices", tokens=512, matrix_dtype="float16"),
)

test_conv = compare(
    Conv,
    _row("Conv step"),
    _alone("Conv step, 8191 channels", channels=8191),
    _row("Conv, T = 2048", 1.8, tokens=2048),
    _alone("Conv, T = 2048, channel-major", tokens=2048, swapped=True),
    _alone("Conv, T = 2047, 8191 channels", tokens=2047, channels=8191),
    _alone("Conv, T = 2048, float32", tokens=2048, dtype="float32"),
)
