"""Gated DeltaNet on the CPU, against onnxruntime's fused ops with their state bound in place."""

import numpy as np

from benchmarks.harness import Case, Row, Timed, assert_close, compare
from benchmarks.onnx_graph import bound, session_of
from metalrt import ops, reference
from metalrt.ops._gdn.inputs import Heads, conv_inputs, layer_inputs, rule_inputs

_DIM = 128
_KEY_HEADS = 16
_WIDTH = 4


def _tolerance(dtype):
    return 1e-5 if dtype == "float32" else 5e-3


class _OnnxOp:
    """One com.microsoft node with a state, on as many threads as the device has."""

    def __init__(self, dev, op, inputs, result, **attributes):
        """`inputs` are float32 arrays in the op's order, by name; "" skips an optional one."""
        self._inputs = {name: array for name, array in inputs.items() if name}
        self._result = result
        outputs = {"result": result, "new_state": inputs["state"]}
        nodes = [(op, list(inputs), list(outputs))]
        self._session = session_of(
            dev, nodes, self._inputs, outputs, {}, domain="com.microsoft", **attributes
        )

    def bound_to(self, state):
        """A function that runs the op, and updates `state` in place."""
        outputs = {"result": self._result, "new_state": state}
        return bound(self._session, self._inputs | {"state": state}, outputs)


class _Stateful(Case):
    def placed(self, array, swapped=False):
        """A Buffer, perhaps with its last two axes swapped in memory."""
        return (
            self.put(array.swapaxes(-1, -2).copy()).swapaxes(-1, -2) if swapped else self.put(array)
        )

    def for_onnx(self, array):
        """As float32, in memory that is aligned and paged as ours is."""
        return self.put(np.ascontiguousarray(array, np.float32)).numpy()

    def timed(self, steps, check, framework="metalrt"):
        """Each of the steps works on a state of its own. `check` looks at the first one's."""

        def in_turn():
            for step in steps:
                step()

        def verify():
            steps[0]()
            check()

        return Timed(in_turn if len(steps) > 1 else steps[0], verify, framework, len(steps))


class Recurrence(_Stateful):
    def __init__(self, dev, tokens=1, heads=32, dim=_DIM, states=1, dtype="float32", swapped=False):
        super().__init__(dev)
        shape = Heads(_KEY_HEADS, heads, dim, dim)
        *self.inputs, self.state = rule_inputs(self.rng, (1, tokens), shape, dtype)
        self.states, self.dtype, self.swapped = states, dtype, swapped
        self.bytes = 2 * self.state.nbytes + sum(x.nbytes for x in (*self.inputs, self.inputs[2]))
        self.footprint = self.bytes + (states - 2) * self.state.nbytes
        self.flops = 6 * tokens * self.state.size
        # The last head stands for all: the reference takes a Python step for each token.
        self.last_state = self.state[:, -1:].astype(np.float64)
        last = [x[:, :, -1:] for x in self.inputs]
        self.last_output = reference.gated_delta_rule(*last, self.last_state)

    def check(self, o, state):
        assert_close(o[:, :, -1:], self.last_output, _tolerance(self.dtype))
        assert_close(state[:, -1:], self.last_state, 1e-5)

    def metalrt(self):
        q, k, v, g, beta = map(self.put, self.inputs)
        o, rule = self.put(self.inputs[2]), ops.gated_delta_rule
        states = [self.placed(self.state, self.swapped) for _ in range(self.states)]
        steps = [lambda s=s: rule(q, k, v, g, beta, s, out=o) for s in states]
        return self.timed(steps, lambda: self.check(o, states[0]))

    def onnxruntime(self):
        q, k, v, g, beta = (self.for_onnx(x.reshape(*x.shape[:2], -1)) for x in self.inputs)
        o = self.for_onnx(v)
        states = [self.for_onnx(self.state) for _ in range(self.states)]
        op = _OnnxOp(
            self.dev,
            "LinearAttention",
            {"q": q, "k": k, "v": v, "state": states[0], "g": g, "beta": beta},
            o,
            update_rule="gated_delta",
            q_num_heads=_KEY_HEADS,
            kv_num_heads=self.state.shape[1],
        )
        steps = list(map(op.bound_to, states))
        heads = o.reshape(self.inputs[2].shape)
        return self.timed(steps, lambda: self.check(heads, states[0]), "host")


class Layer(_Stateful):
    def __init__(self, dev, tokens=1, heads=32, dtype="float32"):
        super().__init__(dev)
        shape = Heads(_KEY_HEADS, heads, _DIM, _DIM)
        self.inputs = layer_inputs(self.rng, (1, tokens), shape, dtype)
        self.rule = Recurrence(dev, tokens, heads, dtype=dtype)
        self.bytes, self.footprint, self.flops = (
            self.rule.bytes,
            self.rule.footprint,
            self.rule.flops,
        )
        self.dtype = dtype

    def metalrt(self):
        *tokens, weights, conv_state, state = self.inputs
        arrays = (weights.conv, weights.a_log, weights.dt_bias, weights.norm)
        placed = ops.GDNWeights(*map(self.put, arrays))
        qkv, z, a, b, history, memory, y = map(self.put, (*tokens, conv_state, state, tokens[1]))
        layer = ops.gdn_layer

        def check():
            first = [x[:, :48] for x in tokens]  # the reference is slow, and the layer causal
            states = (conv_state.astype(np.float32), state.copy())
            expected = reference.gdn_layer(*first, weights, *states)
            assert_close(y[:, :48], expected, _tolerance(self.dtype))

        return self.timed([lambda: layer(qkv, z, a, b, placed, history, memory, out=y)], check)

    def recurrence_alone(self):
        return self.rule.metalrt()


class Conv(_Stateful):
    """x is token-major unless `swapped`. onnxruntime gets the same inputs, channel-major."""

    def __init__(
        self, dev, tokens=1, channels=8192, history=_WIDTH - 1, dtype="float32", swapped=()
    ):
        super().__init__(dev)
        shape = (1, tokens, channels)
        self.x, self.weight, self.state = conv_inputs(self.rng, shape, dtype, history=history)
        self.dtype, self.swapped = dtype, swapped
        self.bytes = 2 * self.x.nbytes + self.weight.nbytes + 2 * self.state.nbytes
        self.footprint = self.bytes - self.state.nbytes
        self.sample = slice(-256, None)
        self.new_state = self.state[:, self.sample].astype(np.float32)
        x, weight = self.x[..., self.sample], self.weight[self.sample]
        self.expected = reference.causal_conv1d(x, weight, self.new_state)

    def check(self, y, state):
        assert_close(y[..., self.sample], self.expected, _tolerance(self.dtype))
        assert_close(state[:, self.sample], self.new_state[..., -state.shape[-1] :], 0)

    def metalrt(self):
        x, y = (self.placed(self.x, "x" in self.swapped) for _ in range(2))
        weight, state = self.put(self.weight), self.placed(self.state, "state" in self.swapped)
        conv = ops.causal_conv1d
        return self.timed([lambda: conv(x, weight, state, out=y)], lambda: self.check(y, state))

    def onnxruntime(self):
        x, y = (self.for_onnx(self.x.swapaxes(1, 2)) for _ in range(2))
        weight = self.for_onnx(self.weight[:, None])
        state = self.for_onnx(self.state[..., 1 - _WIDTH :])
        inputs = {"x": x, "weight": weight, "": None, "state": state}
        op = _OnnxOp(self.dev, "CausalConvWithState", inputs, y, activation="silu")
        return self.timed([op.bound_to(state)], lambda: self.check(y.swapaxes(1, 2), state), "host")


def _row(name, target=None, **shape):
    return Row(name, shape, cpu={"onnxruntime": target})


def _neighbours(name, **shape):
    return [
        *(_row(f"{name}, Hv {heads}", heads=heads, **shape) for heads in (16, 48, 64)),
        _row(f"{name}, bfloat16", dtype="bfloat16", **shape),
        _row(f"{name}, [V, K] state", swapped=True, **shape),
        _row(f"{name}, K = V = 127", dim=127, **shape),
    ]


test_recurrence = compare(
    Recurrence,
    _row("Recurrence step", 2.5),
    _row("Recurrence step, 24 states", 1.8, states=24),
    *_neighbours("Recurrence step"),
    _row("Recurrence, T = 8", tokens=8),
    _row("Recurrence, T = 2048", 3, tokens=2048),
    *_neighbours("Recurrence, T = 257", tokens=257),
)

test_layer = compare(
    Layer,
    Row("Layer step", cpu={"recurrence_alone": 1 / 1.3}),
    Row("Layer step, bfloat16", {"dtype": "bfloat16"}, cpu={"recurrence_alone": None}),
    Row("Layer, T = 512", {"tokens": 512}, cpu={"recurrence_alone": None}),
)

test_conv = compare(
    Conv,
    _row("Conv step", 10),
    _row("Conv step, [C, W] state", history=_WIDTH),
    _row("Conv step, [W - 1, C] state", swapped=("state",)),
    _row("Conv step, bfloat16", dtype="bfloat16"),
    _row("Conv step, 8191 channels", channels=8191),
    _row("Conv, T = 2048", 8, tokens=2048),
    _row("Conv, T = 2048, channel-major", tokens=2048, swapped=("x",)),
    _row("Conv, T = 513, bfloat16", tokens=513, dtype="bfloat16"),
)
