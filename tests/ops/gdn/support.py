"""Runs the three stateful Gated DeltaNet ops alike, and compares them with the reference."""

import dataclasses

import numpy as np

from metalrt import ops, reference
from metalrt._cases import map_arrays
from metalrt.ops._gdn.inputs import Heads, conv_inputs, layer_inputs, rule_inputs
from tests.support.arrays import assert_close, assert_same_bits, tolerance

OPS = ("causal_conv1d", "gated_delta_rule", "gdn_layer")
# Nothing is square, which would hide a transposed state or a wrong head map.
SMALL = Heads(2, 4, 24, 20)
USUAL = Heads(1, 2, 128, 128)

# For each op: how many leading arguments have a token axis, how many trailing ones are states, and
# which argument the result is like.
_ROLES = {"causal_conv1d": (1, 1, 0), "gated_delta_rule": (5, 1, 2), "gdn_layer": (4, 2, 1)}


@dataclasses.dataclass(frozen=True)
class Problem:
    """An op with its positional arguments, as NumPy arrays."""

    op: str
    tokens: tuple
    weights: tuple
    states: tuple

    @classmethod
    def of(cls, op, args):
        tokens, states, _ = _ROLES[op]
        return cls(op, tuple(args[:tokens]), tuple(args[tokens:-states]), tuple(args[-states:]))

    @classmethod
    def random(cls, op, rng, shape, dtype="float32", heads=SMALL, slots=None, **conv):
        if op == "causal_conv1d":
            return cls.of(op, conv_inputs(rng, (*shape, 40), dtype, slots=slots, **conv))
        if op == "gated_delta_rule":
            return cls.of(op, rule_inputs(rng, shape, heads, dtype, slots=slots))
        return cls.of(op, layer_inputs(rng, shape, heads, dtype, slots=slots, **conv))

    @property
    def args(self):
        return (*self.tokens, *self.weights, *self.states)

    @property
    def main(self):
        return self.tokens[_ROLES[self.op][2]]

    @property
    def state_out_names(self):
        return ("conv_state_out", "state_out")[-len(self.states) :]

    def replace(self, **changes):
        return dataclasses.replace(self, **changes)

    def window(self, start, stop, rows=slice(None)):
        return self.replace(tokens=tuple(x[rows, start:stop] for x in self.tokens))

    def run(self, put, states=None, out=None, **options):
        """Returns the result and the states. `states` are already on the device, if given."""
        states = put(self.states) if states is None else states
        if options.get("outputs", True) and out is None:
            out = put.poisoned(self.main.shape, self.main.dtype.name)
        inputs = put((*self.tokens, *self.weights))
        result = getattr(ops, self.op)(*inputs, *states, out=out, **put(options))
        assert result is out
        return result, states

    def expected(self, **options):
        states = map_arrays(np.copy, self.states)
        function = getattr(reference, self.op)
        return function(*self.tokens, *self.weights, *states, **options), states

    def limit(self, method="auto"):
        """The documented accuracy, which the least precise input decides."""
        limit = max(tolerance(x.dtype) for x in self.tokens)
        chunked = method == "chunked" or (method == "auto" and self.main.shape[1] > 16)
        return 1e-2 if limit > 1e-5 and chunked and self.op != "causal_conv1d" else limit

    def check(self, put, limit=None, out=None, **options):
        """Runs the op, compares everything with the reference, and returns result and states."""
        limit = limit or self.limit(options.get("method", "auto"))
        want, want_states = self.expected(**options)
        result, states = self.run(put, out=out, **options)
        if want is not None:
            assert_close(result, want, limit)
            silent = ~want.any(axis=tuple(range(2, want.ndim)))
            assert not np.array(result)[silent].astype(np.float32).any()
        for state, before, after in zip(states, self.states, want_states, strict=True):
            if state is not None:
                _check_state(np.array(state), before, after, limit)
        return result, states


def _check_state(state, before, after, limit):
    for slot in range(len(state)):
        moves_values = state.ndim == 3
        if moves_values or before[slot].tobytes() == after[slot].tobytes():
            assert_same_bits(state[slot], after[slot])
        else:
            assert_close(state[slot], after[slot], limit)
