import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

from metalrt import ops
from tests.ops.sampling.support import BELOW_ONE, floats, ints
from tests.ops.speculation.support import check_select, sampling, selector_inputs
from tests.support.arrays import FLOATS, assert_close, assert_same_bits, get


def without_edges(rows):
    """Arguments for lanes whose scores are just the given logits, [L, P, vocabulary]."""
    logits = np.pad(floats(rows), ((0, 0), (1, 0), (0, 0)))
    codebook = np.zeros((logits.shape[-1], 4), np.float32)
    hidden = np.ones((*logits.shape[:2], 4), np.float32)
    return logits, hidden, codebook, codebook, np.zeros(len(logits), np.int32)


@pytest.mark.parametrize("dtype", FLOATS)
def test_matches_the_reference(put, rng, dtype):
    args = selector_inputs(rng, 4, 8, 5003, 256, (dtype,) * 4)
    draft = check_select(put, *args, **sampling(rng, 4, 7))
    assert (draft.tokens != draft.candidates[..., 0]).any(), "the edges should change some choice"


def test_a_real_vocabulary(put, rng):
    check_select(put, *selector_inputs(rng, 1, 8, 248_320, 8))


def test_64_lanes_of_16_rows(put, rng):
    check_select(put, *selector_inputs(rng, 64, 16, 70, 12), **sampling(rng, 64, 15), candidates=6)


@pytest.mark.parametrize(
    ("rows", "rank", "candidates"),
    [(2, 1, 1), (3, 128, 5), (64, 3, 32), (3, 390, 17), (2, 4096, 16)],
)
def test_sizes_up_to_the_limits(put, rng, rows, rank, candidates):
    args = selector_inputs(rng, 2, rows, 90, rank)
    check_select(put, *args, **sampling(rng, 2, rows - 1), candidates=candidates)


@pytest.mark.parametrize("sizes", [(0, 4, 9, 8), (2, 1, 9, 8), (2, 4, 0, 8), (2, 4, 9, 0)], ids=str)
def test_empty_axes(put, rng, sizes):
    check_select(put, *selector_inputs(rng, *sizes))


def test_walks_left_to_right_and_does_not_search(put):
    logits, hidden, predecessor, _, anchors = without_edges([[[0, 1.0, 0.9], [0.1, 0, 0]]])
    predecessor, successor = predecessor.copy(), predecessor.copy()
    predecessor[2, 0] = successor[1, 0] = 10  # the best path is 2, 1
    draft = check_select(put, logits, hidden, predecessor, successor, anchors)
    assert draft.tokens.tolist() == [[1, 0]]


def test_ignores_the_anchors_row(put, rng):
    logits, hidden, *rest = selector_inputs(rng, 2, 4, 50, 8)
    logits[:, 0] = hidden[:, 0] = np.nan
    assert (check_select(put, logits, hidden, *rest).tokens >= 0).all()


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0}, {"temperature": [0, 0.0], "uniforms": [[0.9] * 3] * 2}]
)
def test_greedy_lanes_write_a_one_hot_distribution(put, rng, options):
    draft = check_select(put, *selector_inputs(rng, 2, 4, 50, 8), **options)
    np.testing.assert_array_equal(draft.probabilities, draft.candidates == draft.tokens[..., None])


def test_greedy_takes_the_first_of_equal_scores(put):
    assert check_select(put, *without_edges([[[0, 3, 1, 3]]])).tokens.tolist() == [[1]]


def test_the_largest_uniform_never_draws_a_masked_candidate(put, rng):
    rows = rng.standard_normal((40, 1, 30))
    rows[..., 11:] = -np.inf
    uniforms = np.full((40, 1), BELOW_ONE)
    draft = check_select(put, *without_edges(rows), temperature=1.0, uniforms=uniforms)
    np.testing.assert_array_equal(draft.tokens, draft.candidates[..., 10])


def test_a_uniform_of_zero_never_draws_a_candidate_with_no_chance(put):
    logits, hidden, predecessor, successor, anchors = without_edges([[[3, 2, 1]]])
    successor = successor.copy()
    successor[0] = np.nan
    args = (logits, hidden, predecessor, successor, anchors)
    draft = check_select(put, *args, temperature=1.0, uniforms=[[0.0]])
    assert (draft.tokens[0, 0], draft.probabilities[0, 0, 0]) == (1, 0)


def test_a_short_vocabulary_pads_the_candidates(put, rng):
    draft = check_select(put, *selector_inputs(rng, 2, 3, 5, 8), **sampling(rng, 2, 2))
    assert (draft.candidates[..., 5:] == -1).all()
    assert not draft.probabilities[..., 5:].any()


@pytest.mark.parametrize("fault", ["masked", "nan", "infinite", "nan hidden"])
def test_a_lane_ends_where_its_best_score_is_not_finite(put, rng, fault):
    logits, hidden, *rest = selector_inputs(rng, 3, 5, 40, 8)
    if fault == "nan hidden":
        hidden[:2, 3, 1] = np.nan
    elif fault == "infinite":
        logits[:2, 3, 7] = np.inf
    else:
        logits[:2, 3] = np.nan if fault == "nan" else -np.inf
    draft = check_select(put, logits, hidden, *rest, **sampling(rng, 3, 4))
    assert (draft.tokens >= 0).sum(-1).tolist() == [2, 2, 4]
    assert not draft.probabilities[:2, 2:].any()
    assert not draft.confidence[:2, 2:].any()
    assert (draft.candidates[:, 3] >= 0).all()


def test_an_anchor_out_of_range_ends_only_its_lane(put, rng):
    *args, _ = selector_inputs(rng, 5, 3, 40, 8)
    draft = check_select(put, *args, ints([-1, 39, 40, 2**31 - 1, -(2**31)]))
    assert (draft.tokens >= 0).sum(-1).tolist() == [0, 2, 0, 0, 0]


def test_allocates_a_frozen_draft_with_repeatable_bits(put, rng):
    args, options = put((selector_inputs(rng, 2, 4, 300, 32), sampling(rng, 2, 3)))
    first, second = (ops.dflash2_select(*args, **options) for _ in range(2))
    for field in dataclasses.fields(ops.Draft):
        assert_same_bits(getattr(first, field.name), getattr(second, field.name))
    with pytest.raises(dataclasses.FrozenInstanceError):
        first.tokens = None


@pytest.mark.parametrize("temperature", [0.0, 0.8])
def test_agrees_with_the_dflash_package(put, rng, monkeypatch, temperature):
    import torch
    from dflash import model

    logits, hidden, predecessor, successor, anchors = selector_inputs(rng, 3, 8, 2000, 64)
    args = put((logits, hidden, predecessor, successor, anchors))
    uniforms = put(rng.random((3, 7), np.float32))
    ours = get(ops.dflash2_select(*args, temperature=temperature, uniforms=uniforms))

    settings = {"selector_rank": 64, "selector_top_k": 16}
    selector = model.CandidateSelector(
        SimpleNamespace(vocab_size=2000, hidden_size=64, dflash_config=settings)
    ).requires_grad_(False)
    selector.predecessor_codebook.weight.copy_(torch.from_numpy(predecessor))
    selector.successor_codebook.weight.copy_(torch.from_numpy(successor))
    selector.hidden_projection.weight.copy_(torch.eye(64))
    hidden, logits = torch.from_numpy(hidden[:, 1:]), torch.from_numpy(logits[:, 1:])

    # It draws with torch's generator, so it is led along our path, and its q is compared.
    unsorted = torch.topk(logits, 16, sorted=False).indices.numpy()
    path = iter(torch.from_numpy((unsorted == ours.tokens[..., None]).argmax(-1).T))
    monkeypatch.setattr(model, "_sample_probs", lambda q: next(path))
    tokens, candidates, q = selector.select(hidden, logits, torch.from_numpy(anchors), temperature)

    np.testing.assert_array_equal(ours.tokens, tokens)
    our_order, order = np.argsort(ours.candidates), np.argsort(candidates.numpy())
    np.testing.assert_array_equal(np.sort(ours.candidates), np.sort(candidates))
    if temperature:
        theirs = np.take_along_axis(q.numpy(), order, -1)
        assert_close(np.take_along_axis(ours.probabilities, our_order, -1), theirs, 1e-5)
