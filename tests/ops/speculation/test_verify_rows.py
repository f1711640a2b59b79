import numpy as np
import pytest

from metalrt import ops
from tests.ops.sampling.support import floats, ints
from tests.ops.speculation.support import check_rows
from tests.support.arrays import FLOATS, cast, get

INTERCEPT = [0, -0.35, -0.8, -0.75, -0.75, -0.85, -0.45]
ONE_LANE_COST = np.interp(np.arange(9), [1, 2, 4, 8], [0.60, 0.69, 0.85, 1]).tolist()


def tiled_cost(lanes, rows):
    """A cost that rises slowly, and jumps wherever a matrix product needs another tile."""
    count = np.arange(lanes * rows + 1)
    return floats(1 + count * 0.1 / lanes + count // (3 * lanes) * 0.1)


@pytest.mark.parametrize(("confidence", "expected"), [(0.01, 1), (0.6, 3), (0.999, 8)])
def test_one_lane_with_typical_values(put, confidence, expected):
    confidences = floats([[confidence] * 7])
    assert check_rows(put, confidences, ONE_LANE_COST, slope=0.7, intercept=INTERCEPT) == [expected]


@pytest.mark.parametrize("lookahead", [False, True])
@pytest.mark.parametrize(("lanes", "rows"), [(3, 8), (64, 16), (65, 64), (512, 9), (4096, 2)])
def test_matches_the_reference_up_to_the_limits(put, rng, lanes, rows, lookahead):
    confidence = floats(rng.random((lanes, rows - 1)) ** 0.3)
    maximum = ints(rng.integers(rows // 2, rows + 1, lanes))
    options = {"slope": 0.7, "intercept": floats(rng.normal(0, 0.3, rows - 1)), "maximum": maximum}
    taken = check_rows(put, confidence, tiled_cost(lanes, rows), lookahead=lookahead, **options)
    assert lanes < sum(taken) < lanes * rows


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_16_bit_arguments(put, rng, dtype):
    confidence, intercept = cast(rng.random((4, 7)), dtype), cast(INTERCEPT, dtype)
    check_rows(put, confidence, cast(tiled_cost(4, 8), dtype), intercept=intercept)


def test_stops_at_the_first_loss_unless_it_looks_ahead(put):
    confidence, cost = floats([[0.9] * 3]), [0, 1, 2, 2, 2]
    assert check_rows(put, confidence, cost) == [1]
    assert check_rows(put, confidence, cost, lookahead=True) == [4]


def test_without_lookahead_a_token_never_decides_its_own_verification(put, rng):
    # The token at position 0 reaches verify_rows only through the confidences after it.
    cost = [0, 1, 1.7, 1.7, 1.7]
    sure, unsure = floats([[0.6, 0.99, 0.99]]), floats([[0.6, 0.01, 0.01]])
    assert check_rows(put, sure, cost) == check_rows(put, unsure, cost) == [1]
    assert check_rows(put, sure, cost, lookahead=True) == [4]
    assert check_rows(put, unsure, cost, lookahead=True) == [1]


def test_an_equal_worth_is_no_gain(put):
    confidence, cost = floats([[0.5, 0.5]]), [0, 1, 1.5, 1.75]
    assert check_rows(put, confidence, cost) == [1]
    assert check_rows(put, confidence, cost, lookahead=True) == [1]


def test_ties_go_to_the_lower_lane(put):
    cost = [1] * 8 + [9] * 2  # room for four drafts
    assert check_rows(put, floats([[0.7, 0.7]] * 3), cost) == [3, 2, 2]


def test_free_rows_are_taken_however_unlikely(put):
    assert check_rows(put, np.zeros((2, 3), np.float32), [1] * 9) == [4, 4]


def test_nan_counts_as_zero_and_confidence_is_clamped(put):
    confidence = floats([[np.nan, 0.9], [np.inf, 7.0], [-np.inf, 0.9], [1.0, np.nan]])
    assert check_rows(put, confidence, floats(1 + np.arange(13) * 0.01)) == [1, 3, 1, 2]


@pytest.mark.parametrize("every_row", [False, True])
def test_maximum_is_clamped_in_an_array(put, every_row):
    maximum = ints([-(2**31), 0, 2, 4, 2**31 - 1])
    confidence = np.full((5, 3), 0.9, np.float32)
    rows = check_rows(put, confidence, [1] * 21, maximum=maximum, every_row=every_row)
    assert rows == [1, 1, 2, 4, 4]


def test_every_row_ignores_the_cost(put):
    cost = floats(10.0 ** np.arange(9))
    assert check_rows(put, np.zeros((2, 3), np.float32), cost, every_row=True) == [4, 4]


def test_costs_below_the_lane_count_are_unused(put):
    assert check_rows(put, floats([[0.9], [0.9]]), [float("nan"), -1, 1, 1, 1]) == [2, 2]


@pytest.mark.parametrize(("lanes", "drafts"), [(0, 3), (3, 0)])
def test_empty_axes(put, lanes, drafts):
    confidence = put(np.zeros((lanes, drafts), np.float32))
    assert get(ops.verify_rows(confidence, [1] * (lanes + 1))).tolist() == [1] * lanes
