import dataclasses

import numpy as np
import pytest

from metalrt import ops
from metalrt.ops._speculation import accept as planning
from tests.ops.sampling.support import BELOW_ONE, floats, ints
from tests.ops.speculation.support import certain_draft, check_accept, likely_draft, sampling
from tests.support.arrays import FLOATS, Guarded, cast, normal


def logits_of(probabilities):
    with np.errstate(divide="ignore"):
        return floats(np.log(probabilities))


def lanes_of(count, rows, token, candidates, q):
    """Equal lanes of one draft each, given the target's probabilities for both rows."""
    draft = ops.Draft(
        ints([[token]] * count), ints([[candidates]] * count), floats([[q]] * count), None
    )
    return logits_of([rows] * count), draft


@pytest.mark.parametrize("vocabulary", [4096, 3001])
@pytest.mark.parametrize("dtype", FLOATS)
def test_matches_the_reference(put, rng, dtype, vocabulary):
    logits = normal(rng, (8, 8, vocabulary), dtype, 4.0)
    verdict = check_accept(
        put, logits, likely_draft(rng, logits, agreement=0.6), **sampling(rng, 8, 8)
    )
    assert len(set(verdict.keep)) > 2


@pytest.mark.parametrize(("rows", "vocabulary"), [(4, 248_320), (2, 1_100_001)])
def test_long_rows(put, rng, rows, vocabulary):
    logits = normal(rng, (2, rows, vocabulary))
    options = sampling(rng, 2, rows)
    options["uniforms"][:, -1] = 0.97
    check_accept(put, logits, certain_draft(logits[:, :-1].argmax(-1)), **options)


@pytest.mark.parametrize(("lanes", "rows", "width"), [(64, 16, 16), (4, 64, 32), (3, 17, 1)])
def test_many_lanes_and_rows(put, rng, lanes, rows, width):
    logits = normal(rng, (lanes, rows, 40), scale=6.0)
    draft = likely_draft(rng, logits, width, agreement=0.99)
    verdict = check_accept(put, logits, draft, **sampling(rng, lanes, rows))
    assert verdict.keep.max() > 15


def test_rows_taken_in_several_waves(gpu, rng, monkeypatch):
    monkeypatch.setattr(planning, "_WAVE_BYTES", 1)
    monkeypatch.setattr(planning, "_SCAN_GROUPS_PER_CORE", 1)
    put = Guarded(gpu)
    logits = normal(rng, (9, 9, 4999), scale=6.0)  # a shape of its own, so that no plan is cached
    draft = likely_draft(rng, logits, agreement=1.0)
    options = sampling(rng, 9, 9) | {"rows": ints([9, 1, 2, 3, 4, 9, 7, 8, 9])}
    draft.tokens[3, 1] = draft.candidates[3, 1, 5]
    assert {1, 2, 9} < set(check_accept(put, logits, draft, **options).keep)
    shaping = {"top_k": [0, 0, 3] * 3, "counts": ints(logits[:, 4] > 15), "presence_penalty": 2}
    assert check_accept(put, logits, draft, **options, **shaping).keep.max() > 4
    put.check()


@pytest.mark.parametrize("row_bytes", [0, 10**6, 7 * 10**6, 10**9])
def test_waves_cover_each_row_once(row_bytes):
    for rows in range(1, 65):
        waves = list(planning._waves(rows, row_bytes))
        assert [r for first, count in waves for r in range(first, first + count)] == [*range(rows)]
        assert max(count for _, count in waves) <= 16


def test_greedy_keeps_matching_drafts_then_emits_the_maximum(put):
    logits = floats([np.eye(5)[[3, 1, 4, 2]]] * 4)
    draft = certain_draft([[3, 1, 4], [3, 0, 4], [0, 1, 4], [3, -1, 4]])
    verdict = check_accept(put, logits, draft)
    assert verdict.keep.tolist() == [4, 2, 1, 2]
    assert verdict.tokens.tolist() == [
        [3, 1, 4, 2],
        [3, 1, -1, -1],
        [3, -1, -1, -1],
        [3, 1, -1, -1],
    ]
    assert verdict.anchors.tolist() == [2, 1, 3, 1]


@pytest.mark.parametrize("dtype", FLOATS)
def test_greedy_takes_the_first_maximum_by_exact_order(put, dtype):
    tiny = 1e-39 if dtype != "float16" else 1e-7
    logits = np.full((5, 1, 3000), -1.0)
    logits[0, 0, [2999, 1100, 1029, 1030]] = 2
    logits[1, 0, [70, 90, 2000]] = -0.0, 0.0, 0.0
    logits[2, 0, [5, 6, 7, 2500]] = 0.0, tiny, 2 * tiny, tiny
    logits[3, 0, [5, 1500, 2600]] = -2 * tiny, -tiny, -tiny
    logits[4, 0, :2998] = np.nan
    verdict = check_accept(put, cast(logits, dtype), certain_draft(np.empty((5, 0))))
    assert verdict.anchors.tolist() == [1029, 70, 7, 1500, 2998]


def test_rows_limit_the_drafts_and_are_clamped_in_an_array(put):
    logits = floats([np.eye(4)] * 5)
    rows = ints([-(2**31), 0, 2, 4, 2**31 - 1])
    verdict = check_accept(put, logits, certain_draft([[0, 1, 2]] * 5), rows=rows)
    assert verdict.keep.tolist() == [1, 1, 2, 4, 4]


def test_a_draft_stands_while_u_times_q_is_below_the_target(put):
    logits, draft = lanes_of(2, [[0.2, 0.8], [0, 1]], 0, [0, 1], [0.5, 0.5])
    verdict = check_accept(put, logits, draft, temperature=1, uniforms=[[0.39, 0], [0.41, 0]])
    assert verdict.tokens.tolist() == [[0, 1], [1, -1]]


def test_a_rejection_draws_from_the_residual_in_token_order(put):
    # The residual is 0, 0.1, 0, 0.3, 0.
    logits, draft = lanes_of(
        4, [[0.1, 0.3, 0.2, 0.3, 0.1]] * 2, 4, [4, 2, 1, 0], [0.45, 0.2, 0.2, 0.15]
    )
    uniforms = floats([[0.9, u] for u in (0, 0.24, 0.26, BELOW_ONE)])
    verdict = check_accept(put, logits, draft, temperature=1.0, uniforms=uniforms)
    assert verdict.anchors.tolist() == [1, 1, 3, 3]


def test_a_tiny_residual_is_not_lost_beside_the_candidates(put):
    row = np.zeros(3000)
    row[[10, 20, 30, 2500]] = 0.5, 0.5, 1e-12, 3e-12
    logits, draft = lanes_of(2, [row] * 2, 10, [10, 20], [1.0, 0.6])
    verdict = check_accept(put, logits, draft, temperature=1, uniforms=[[0.9, 0.2], [0.9, 0.3]])
    assert verdict.anchors.tolist() == [30, 2500]


def test_an_empty_residual_falls_back_on_the_target(put):
    logits, draft = lanes_of(2, [[0.5, 0.5, 0], [0, 0, 1]], 0, [0, 1], [1.0, 1.0])
    verdict = check_accept(put, logits, draft, temperature=1, uniforms=[[0.9, 0.2], [0.9, 0.7]])
    assert verdict.tokens.tolist() == [[0, -1], [1, -1]]


def test_a_token_listed_twice_has_both_shares(put):
    logits, draft = lanes_of(2, [[0.4, 0.6], [1, 0]], 0, [0, 1, 0], [0.4, 0.2, 0.4])
    verdict = check_accept(put, logits, draft, temperature=1, uniforms=[[0.45, 0], [0.55, 0]])
    assert verdict.tokens.tolist() == [[0, 0], [1, -1]]


@pytest.mark.parametrize("mask", [-np.inf, np.nan])
def test_masked_tokens_are_never_accepted_or_drawn(put, rng, mask):
    logits = np.full((20, 2, 4000), mask, np.float32)
    logits[..., 1500:2300] = rng.standard_normal((20, 2, 800))
    uniforms = floats([[0, 0], [0, BELOW_ONE]] * 10)
    draft = certain_draft([[7]] * 20)
    verdict = check_accept(put, logits, draft, temperature=1.0, uniforms=uniforms)
    assert verdict.tokens.tolist() == [[1500, -1], [2299, -1]] * 10


@pytest.mark.parametrize("row", [[-np.inf] * 3, [np.nan] * 3, [0, np.inf, 0]], ids=str)
def test_a_row_whose_best_is_not_finite_yields_minus_one(put, rng, row):
    logits = floats([[[99, 0, 0], row, [0, 0, 0]]] * 2)
    verdict = check_accept(put, logits, certain_draft([[0, 1]] * 2), **sampling(rng, 2, 3))
    assert verdict.tokens.tolist() == [[0, -1, -1]] * 2
    assert (verdict.keep.tolist(), verdict.anchors.tolist()) == ([2, 2], [-1, -1])


def test_extreme_temperatures_in_an_array(put, rng):
    temperature = floats([np.nan, -1, 1e-42, 1e-37, 1e38, np.inf])
    logits = normal(rng, (6, 1, 100), scale=30.0)
    logits[..., 0] = -np.inf
    options = {"temperature": temperature, "uniforms": floats([[0.5]] * 6)}
    verdict = check_accept(put, logits, certain_draft(np.empty((6, 0))), **options)
    assert verdict.anchors.tolist() == [*logits[:4, 0].argmax(-1), 50, 50]


@pytest.mark.parametrize("shape", [(0, 3, 9), (2, 1, 9), (2, 3, 0)], ids=str)
def test_empty_axes(put, rng, shape):
    draft = certain_draft(np.zeros((shape[0], shape[1] - 1)))
    check_accept(put, normal(rng, shape), draft, **sampling(rng, *shape[:2]))


def test_takes_a_draft_of_lists_and_returns_a_frozen_verdict(put):
    verdict = ops.accept(put(floats([np.eye(2)])), ops.Draft([[0]], [[[0]]], [[[1.0]]], None))
    assert np.array(verdict.tokens).tolist() == [[0, 1]]
    with pytest.raises(dataclasses.FrozenInstanceError):
        verdict.keep = None
