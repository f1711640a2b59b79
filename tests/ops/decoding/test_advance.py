import numpy as np

from metalrt.ops._decoding import op, reference
from metalrt.ops._decoding.cases import cases
from tests.support.arrays import get


def test_a_round_is_cut_at_a_stop_token_and_at_the_limit(put):
    (case,) = cases()
    (lanes, tokens, stops, reports), options = case.arguments(put)
    op.advance(lanes, tokens, stops, reports, **options)
    lanes, reports = get((lanes, reports))
    assert lanes[:, op.KEPT].tolist() == [2, 2, 2, 0, 0]
    assert lanes[:, op.SLOT].tolist() == [3, -1, -1, -1, -1]
    assert lanes[:, op.KEPT_SLOT].tolist() == [3, 0, 1, -1, 2]
    assert lanes[0, [op.TOKEN, op.POSITION, op.REMAINING, op.TURN]].tolist() == [6, 9, 7, 0]
    assert reports[0].tolist() == [[2, 1, 5, 63, 0, 6, 7, 8, 9, 0, 0], [0] * 11]


def test_garbage_stays_in_bounds(put, rng):
    count, vocabulary = 70, 40
    lanes = rng.integers(-(2**31), 2**31, (count, op.LANE_WORDS), np.int32)
    lanes[::2, op.SLOT] = rng.permutation(count // 2)
    tokens = rng.integers(-3, vocabulary + 3, (count, 4), np.int32)
    stops = rng.integers(0, 2**31, (count, 2), np.int32) & 0x01010101
    arrays = lanes, tokens, stops, np.zeros((count // 2, 2, 6), np.int32)
    counts = np.zeros((count, vocabulary), np.int32)
    *placed, placed_counts = put((*arrays, counts))
    op.advance(*placed, vocabulary=vocabulary, counts=placed_counts)
    reference.advance(*arrays, vocabulary=vocabulary, counts=counts)
    for result, expected in zip(get((*placed, placed_counts)), (*arrays, counts), strict=True):
        np.testing.assert_array_equal(result, expected)
