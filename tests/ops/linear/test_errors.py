import numpy as np
import pytest

import metalrt
from metalrt import ops


def ones(*shape):
    return np.ones(shape, np.float32)


def weight(*shape, device=None):
    return ops.Weight.from_array(ones(*shape), device=device)


def joined():
    return ops.Weight.join([weight(2, 8), weight(3, 8)])


def moe(router=(4, 8), up=(4, 3, 8), down=(4, 8, 3), k=2, **others):
    return ops.moe(X, weight(*router), weight(4, 3, 8), weight(*up), weight(*down), k=k, **others)


def experts(*routing):
    return ops.experts(X, routing, weight(4, 3, 8), weight(4, 3, 8), weight(4, 8, 3))


def shared(vector, down=(8, 5)):
    return moe(shared=(weight(5, 8), weight(5, 8), weight(*down), vector))


X, WIDE = ones(2, 8), ones(2, 9)
VALUE_ERRORS = [
    (lambda: ops.linear(X, weight(5, 7)), r"linear: weight .* K = 8 \(from x\), got \[5, 7\]"),
    (lambda: ops.linear(X, weight(2, 5, 8)), r"weight must have shape \[N, K\]"),
    (lambda: ops.linear(ones(), weight(5, 8)), r"x must have shape \[..., K\]"),
    (lambda: ops.linear(X, weight(5, 8), bias=ones(4)), "bias .* N = 5"),
    (lambda: ops.linear(X, weight(5, 8), residual=ones(5)), r"residual must have shape \[2, N\]"),
    (lambda: ops.linear(X, weight(5, 8), norm=ones(5)), "norm .* K = 8"),
    (lambda: ops.linear(X, weight(5, 8), norm=ones(8), eps=-1.0), "eps must not be negative"),
    (lambda: ops.linear(X, weight(8, 8), residual=X, out=X), "must not overlap x"),
    (lambda: ops.linear(X, weight(8, 8), residual=WIDE[:, 1:], out=WIDE[:, :8]), "overlap resid"),
    (lambda: ops.linear(X, weight(2, 8), residual=WIDE[:, :2].T, out=WIDE[:, :2]), "overlap resid"),
    (lambda: ops.linear(X, weight(5, 8, device=metalrt.Device("cpu"))), "weight must be on the"),
    (lambda: ops.swiglu(X, weight(5, 8), weight(6, 8)), r"swiglu: up .* N = 5 \(from gate\)"),
    (lambda: ops.swiglu(X, joined(), weight(5, 8)), "gate must not be joined"),
    (lambda: ops.embedding([1, 5], weight(5, 8)), r"tokens must be in 0\.\.4, got 5"),
    (lambda: ops.embedding(-1, weight(5, 8)), r"tokens must be in 0\.\.4, got -1"),
    (lambda: ops.embedding([0], weight(2, 5, 8)), r"table must have shape \[N, K\]"),
    (lambda: moe(k=0), r"moe: k must be in 1\.\.4, got 0"),
    (lambda: moe(k=5), r"k must be in 1\.\.4, got 5"),
    (lambda: moe(router=(5, 8)), r"gate .* E = 5 \(from router\)"),
    (lambda: moe(up=(4, 2, 8)), "up .* F = 3"),
    (lambda: moe(down=(4, 3, 8)), r"down must have shape \[E, K, F\]"),
    (lambda: moe(residual=ones(8)), "residual must have shape"),
    (lambda: moe(router_bias=ones(5)), "router_bias .* E = 4"),
    (lambda: moe(biases=(ones(4, 3),) * 3), r"down's bias must have shape \[E, K\]"),
    (lambda: moe(activation="tanh"), "activation must be one of 'silu'"),
    (lambda: moe(limit=-1), "limit must not be negative"),
    (lambda: ops.route(X, weight(4, 8), k=2, scales=ones(3)), "route: scales .* E = 4"),
    (lambda: experts(np.zeros((2, 2), np.int32), ones(2, 3)), r"weights must have shape \[2, 2\]"),
    (lambda: experts(np.zeros((2, 0), np.int32), ones(2, 0)), r"k must be in 1\.\.4, got 0"),
    (lambda: shared(ones(7)), "the shared vector .* K = 8"),
    (lambda: shared(weight(2, 8)), r"the shared vector must have shape \[1, K\]"),
    (lambda: shared(ones(8), down=(8, 4)), "the shared down .* S = 5"),
]
TYPE_ERRORS = [
    (lambda: ops.linear(X, ones(5, 8)), "linear: weight must be a Weight, got ndarray"),
    (lambda: ops.linear(X.astype(np.int32), weight(5, 8)), "x must be float32 or"),
    (lambda: ops.swiglu(X, weight(5, 8), None), "up must be a Weight, got NoneType"),
    (lambda: ops.embedding(X, weight(5, 8)), "tokens must be int32 or int64, got float32"),
    (lambda: ops.embedding([1.5], weight(5, 8)), "tokens must be integers"),
    (lambda: moe(k=2.0), "k must be an int"),
    (lambda: moe(shared=(weight(5, 8),) * 3), r"shared must be \(gate, up, down, vector\)"),
    (lambda: moe(shared=(X,) * 4), "the shared gate must be a Weight"),
    (lambda: shared(None), r"shared must be \(gate, up, down, vector\)"),
    (lambda: moe(biases=(X, X)), r"moe: biases must be \(gate, up, down\)"),
    (lambda: experts(X, X), "the chosen experts must be int32"),
]


@pytest.mark.parametrize(("call", "message"), VALUE_ERRORS + TYPE_ERRORS)
def test_bad_calls_are_refused(call, message):
    with pytest.raises(ValueError if (call, message) in VALUE_ERRORS else TypeError, match=message):
        call()
    assert (X == 1).all()
    assert (WIDE == 1).all()
