import numpy as np
import pytest

from metalrt import Batch, ops


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def arguments():
    names = ("q", "k", "v", "key_cache", "value_cache")
    shapes = (2, 3, 4, 8), (2, 3, 2, 8), (2, 3, 2, 8), (2, 9, 2, 8), (2, 9, 2, 8)
    arrays = {name: np.ones(shape, np.float32) for name, shape in zip(names, shapes, strict=True)}
    return arrays | {"k": 2 * arrays["k"], "start_pos": 0}


SHARED = zeros(2, 9, 2, 8)
BAD = [
    ({"q": zeros(2, 3, 32)}, ValueError, r"q must have shape \[B, T, H, d\]"),
    ({"q": zeros(2, 3, 4, 513)}, ValueError, r"q must have d in 1\.\.512"),
    ({"q": zeros(2, 3, 3, 8)}, ValueError, "q must have H a positive multiple of Hkv = 2"),
    ({"v": zeros(2, 3, 2, 4)}, ValueError, "v must have shape"),
    ({"v": None}, ValueError, "k and v must both be given or both be None"),
    ({"sinks": zeros(2)}, ValueError, "sinks must have shape"),
    ({"blocks": [[0]]}, ValueError, r"blocks must have shape \[B, T, K\]"),
    ({"blocks": [[[0]] * 3] * 2, "window": 4}, ValueError, "blocks must come with causal=True"),
    ({"block_size": 0}, ValueError, "block_size must be in 1"),
    ({"gate": zeros(2, 3, 2, 8)}, ValueError, "gate must have shape"),
    ({"value_cache": zeros(2, 8, 2, 8)}, ValueError, "value_cache must have shape .* N = 9"),
    ({"key_cache": SHARED[:1], "value_cache": SHARED[1:]}, ValueError, "a slot for each of 2"),
    ({"key_cache": SHARED, "value_cache": SHARED}, ValueError, "key_cache.*value_cache"),
    ({"key_cache": zeros(2, 9, 2, 8, dtype=np.int32)}, TypeError, "key_cache must be float32"),
    ({"page_table": [[0]]}, ValueError, "page_table must have a slot for each of 2"),
    ({"start_pos": -1}, ValueError, "start_pos must be in 0"),
    ({"start_pos": [1, 2, 3]}, ValueError, r"start_pos must be a number or have shape \[2\]"),
    ({"window": 0}, ValueError, "window must be in 1"),
    ({"first_key": -1}, ValueError, "first_key must be in 0"),
    ({"scale": np.inf}, ValueError, "scale must be finite"),
    ({"batch": Batch(slots=[0, 2])}, ValueError, "slots must be -1 or below 2"),
    ({"batch": Batch(slots=[0, 0], keep=[0, 0])}, ValueError, "slots must not repeat"),
    ({"batch": [0, 1]}, TypeError, "batch must be a metalrt.Batch"),
    ({"rope": [1.0]}, TypeError, "rope must be a metalrt.ops.Rope"),
    ({"rope": ops.Rope([1.0] * 5)}, ValueError, "frequencies must number at most d / 2 = 4"),
    ({"rope": ops.Rope([1.0], k_norm=zeros(4))}, ValueError, "k_norm must have shape"),
    ({"rope": ops.Rope([1.0], eps=-1)}, ValueError, "eps must not be negative"),
    ({"outputs": False, "out": zeros(2, 3, 4, 8)}, ValueError, "out must be None"),
]


@pytest.mark.parametrize(("changes", "kind", "message"), BAD, ids=[row[2] for row in BAD])
def test_a_bad_call_is_refused_and_stores_nothing(changes, kind, message):
    given = arguments() | changes
    before = given["key_cache"].copy()
    with pytest.raises(kind, match=f"attention: .*{message}"):
        ops.attention(**given)
    np.testing.assert_array_equal(given["key_cache"], before)
