import numpy as np
import pytest

import metalrt
from metalrt import ops, reference
from tests.support.arrays import FLOATS, assert_same_bits, cast, get, normal
from tests.support.layouts import garbage, relaid

INF, NAN = np.inf, np.nan


def check(put, scores, k, lengths=None):
    """Runs into poisoned outputs, and requires the reference's very bits."""
    shape = (*scores.shape[:-1], k)
    out = put.poisoned(shape), put(np.full(shape, -7, np.int32))
    values, indices = get(ops.topk(put(scores), k, lengths=put(lengths), out=out))
    expected_values, expected_indices = reference.topk(scores, k, lengths=lengths)
    np.testing.assert_array_equal(indices, expected_indices)
    assert_same_bits(values, expected_values.astype(np.float32))
    return values, indices


def floats(*values):
    return np.array(values, np.float32)


def with_specials(rng, scores, share):
    specials = cast(floats(NAN, -NAN, INF, -INF, 0.0, -0.0, 1e-40, -1e-40, 1e-7), scores.dtype)
    return np.where(rng.random(scores.shape) < share, rng.choice(specials, scores.shape), scores)


def clustered(rng, n):
    scores = 1 + rng.integers(0, 40, n) * 2.0**-23
    scores[::1999], scores[1::1999] = 1e30, -1e30
    return scores


def in_few_buckets(rng, n):
    """All the best scores go to four lanes of a GPU's threadgroup, and then its list overflows."""
    quad = np.arange(n) // 4
    return rng.random(n) + 10 * ((quad - quad // 512 * 201) % 32 < 4)


PATTERNS = {
    "random": lambda rng, n: rng.standard_normal(n),
    "constant": lambda rng, n: np.full(n, 2.5),
    "ascending": lambda rng, n: np.arange(n) - n / 2,
    "descending": lambda rng, n: -np.arange(n),
    "clustered": clustered,
    "three values": lambda rng, n: rng.choice([-1, 0, 1], n, p=[0.5, 0.49, 0.01]),
    "periodic": lambda rng, n: rng.random(n) + 10 * (np.arange(n) % 64 == 0),
    "few buckets": in_few_buckets,
    "log probabilities": lambda rng, n: np.log(rng.random(n)),
    "half masked": lambda rng, n: np.where(rng.random(n) < 0.02, rng.standard_normal(n), -INF),
    "mostly masked": lambda rng, n: np.where(rng.random(n) < 3e-4, 1, -INF),
    "mostly NaN": lambda rng, n: np.where(rng.random(n) < 3e-4, -INF, NAN),
    "every magnitude": lambda rng, n: rng.integers(0, 2**32, n, np.uint32).view(np.float32),
}


def every_pattern(rng, length):
    return np.stack([cast(make(rng, length), "float32") for make in PATTERNS.values()])


def test_ties_go_to_the_lower_index(put):
    values, indices = check(put, floats(1, 3, 2, 3, 2), 4)
    assert (values.tolist(), indices.tolist()) == ([3, 3, 2, 2], [1, 3, 2, 4])


def test_zeros_are_equal_and_keep_their_signs(put):
    values, indices = check(put, floats(-0.0, -1, 0.0, -0.0), 3)
    assert indices.tolist() == [0, 2, 3]
    assert np.signbit(values).tolist() == [True, False, True]


@pytest.mark.parametrize("dtype", FLOATS)
def test_subnormals_keep_their_order(put, dtype):
    kind = cast(0, dtype).dtype
    tiny = np.arange(3, dtype=f"u{kind.itemsize}").view(kind)
    scores = np.concatenate([-tiny[1:], tiny])
    assert check(put, scores, 5)[1].tolist() == [4, 3, 2, 0, 1]


def test_nan_is_never_chosen_and_minus_infinity_is(put):
    values, indices = check(put, floats(NAN, -INF, -NAN, INF, 0), 5)
    assert values.tolist() == [INF, 0, -INF, -INF, -INF]
    assert indices.tolist() == [3, 4, 1, -1, -1]


@pytest.mark.parametrize("k", [1, 16, 32, 33, 512, 1025, 2048])
def test_patterns(put, rng, k):
    check(put, every_pattern(rng, 32_768), k)


@pytest.mark.parametrize("k", [32, 512, 2048])
@pytest.mark.parametrize("length", [511, 513, 1024, 3584, 3585])
def test_rows_about_as_long_as_k(put, rng, k, length):
    check(put, every_pattern(rng, length), k)


@pytest.mark.parametrize(("k", "length"), [(16, 248_320), (300, 100_003)])
@pytest.mark.parametrize("pattern", ["random", "constant", "ascending", "mostly NaN"])
def test_a_long_row_in_parts(put, rng, pattern, k, length):
    check(put, cast(PATTERNS[pattern](rng, length), "float32"), k)


@pytest.mark.parametrize(("k", "dtype"), [(1, "float16"), (16, "bfloat16"), (2048, "float32")])
def test_a_row_of_a_million(put, rng, k, dtype):
    check(put, normal(rng, 1_000_001, dtype), k)


@pytest.mark.parametrize("k", [7, 600])
@pytest.mark.parametrize("length", [0, 1, 20_481, 69_999])
def test_lengths_reach_into_any_part(put, rng, k, length):
    check(put, normal(rng, (1, 70_000)), k, np.array([length], np.int32))


@pytest.mark.parametrize("lengths", [5, [0, 1, 2, 3, 4, 9], [[9, 0, 2], [1, 8, 3]]])
def test_lengths_as_a_number_or_a_list(put, rng, lengths):
    check(put, normal(rng, (2, 3, 9)), 4, lengths)


def test_unsorted_gives_the_same_set(put, rng):
    scores = normal(rng, (2, 5000), "bfloat16")
    values, indices = get(ops.topk(put(scores), 300, sorted=False))
    np.testing.assert_array_equal(np.sort(indices), np.sort(reference.topk(scores, 300)[1]))
    np.testing.assert_array_equal(values, np.take_along_axis(scores, indices, -1))


@pytest.mark.parametrize(("shape", "k"), [((0, 5), 2), ((3, 0), 2), ((0,), 40), ((2, 5), 0)])
def test_nothing_to_select(put, shape, k):
    check(put, np.zeros(shape, np.float32), k)


def test_lengths_in_a_buffer_change_a_replay(dev, rng):
    scores, lengths = normal(rng, (2, 900)), dev.zeros((2,), "int32")
    placed = dev.array(scores)
    with dev.capture() as step:
        _, indices = ops.topk(placed, 8, lengths=lengths)
    for now in ([3, 900], [500, 0]):
        lengths.copy_from(np.array(now, np.int32))
        step.replay()
        np.testing.assert_array_equal(get(indices), reference.topk(scores, 8, lengths=now)[1])


@pytest.mark.parametrize("threads", [1, 3, 8])
@pytest.mark.parametrize(("rows", "k"), [(1, 16), (5, 700)])
def test_any_number_of_cpu_threads(rng, monkeypatch, threads, rows, k):
    monkeypatch.setenv("METALRT_NUM_THREADS", str(threads))
    scores = normal(rng, (rows, 400_003), "bfloat16")
    _, indices = ops.topk(metalrt.Device("cpu").array(scores), k)
    np.testing.assert_array_equal(get(indices), reference.topk(scores, k)[1])


@pytest.mark.parametrize("seed", range(40))
def test_any_shape_layout_and_lengths(put, seed):
    rng = np.random.default_rng(seed)
    leading = tuple(int(n) for n in rng.integers(1, 3, rng.integers(0, 4)))
    length = int(2 ** rng.uniform(0, 17 - len(leading)))
    k = int(2 ** rng.uniform(0, 11))
    scores = normal(rng, (*leading, length), FLOATS[seed % 3])
    scores = with_specials(rng, scores, rng.choice([0, 0.01, 0.9]))
    lengths = relaid(rng, garbage(rng, leading)) if seed % 2 else None

    blanks = np.full((*leading, k), NAN, np.float32), np.full((*leading, k), -7, np.int32)
    out = put(tuple(relaid(rng, blank, written=True) for blank in blanks))
    ops.topk(put(relaid(rng, scores)), k, lengths=put(lengths), out=out)
    values, indices = reference.topk(scores, k, lengths=lengths)
    np.testing.assert_array_equal(get(out[1]), indices)
    assert_same_bits(out[0], values.astype(np.float32))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"k": 2049}, ValueError, "k must be in 0..2048, got 2049"),
        ({"k": -1}, ValueError, "k must be in 0..2048"),
        ({"k": 2.0}, TypeError, "k must be an int"),
        ({"sorted": "yes"}, ValueError, "sorted must be"),
        ({"scores": np.zeros((), np.float32)}, ValueError, "scores must have shape"),
        ({"scores": np.zeros((2, 8), np.int32)}, TypeError, "scores must be float32"),
        ({"scores": np.broadcast_to(floats(0), 2**31)}, ValueError, "scores must have rows of"),
        ({"lengths": [1, 2, 3]}, ValueError, "lengths must"),
        ({"lengths": [1, 9]}, ValueError, "lengths must be in 0..8"),
        ({"lengths": -1}, ValueError, "lengths must be in 0..8"),
    ],
)
def test_refusals(changes, error, message):
    with pytest.raises(error, match=f"topk: {message}"):
        ops.topk(**{"scores": np.zeros((2, 8), np.float32), "k": 2} | changes)


def test_the_result_may_not_overlap_the_scores():
    scores = np.zeros((2, 8), np.float32)
    with pytest.raises(ValueError, match="overlap"):
        ops.topk(scores, 2, out=(scores[:, :2], np.zeros((2, 2), np.int32)))
