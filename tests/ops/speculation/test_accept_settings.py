"""`accept` under the filters and the penalties."""

import numpy as np
import pytest

from metalrt import ops
from tests.ops.sampling.support import FILTERS, assert_distributed, floats, ints
from tests.ops.speculation.support import certain_draft, check_accept, likely_draft, sampling
from tests.support.arrays import normal


@pytest.mark.parametrize("name", FILTERS)
def test_matches_the_reference(put, rng, name):
    logits = normal(rng, (4, 3, 2500), scale=4.0)
    draft, counts = likely_draft(rng, logits), ints(rng.random((4, 2500)) < 0.2)
    check_accept(put, logits, draft, **sampling(rng, 4, 3), counts=counts, **FILTERS[name])


@pytest.mark.parametrize("temperature", [0, 1e-3])
def test_a_rows_penalties_count_the_drafts_before_it_once(put, temperature):
    """Every row has the same logits, so only the penalty moves the best token on."""
    row = np.full(2000, -9.0)
    ranked = list(range(1999, 0, -50))
    row[ranked] = 2 - np.arange(40) / 100
    logits = np.broadcast_to(floats(row), (2, 43, 2000))
    draft = certain_draft([[*ranked, 1999, 1999], [1999, 1999, *ranked]])
    options = {"temperature": temperature, "uniforms": np.full((2, 43), 0.5, np.float32)}
    counts = np.zeros((2, 2000), np.int32)
    verdict = check_accept(put, logits, draft, counts=counts, presence_penalty=1, **options)
    assert verdict.tokens[0].tolist() == [*ranked, 1999, 1999, 1999]
    assert verdict.tokens[1, :3].tolist() == [1999, 1949, -1]


def test_a_draft_that_a_filter_removes_is_rejected_and_never_drawn(put):
    logits = floats([[np.log([0.2, 0.3, 0.2, 0.3])] * 2] * 2)
    draft = ops.Draft(ints([[2]] * 2), ints([[[2, 1]]] * 2), floats([[[0.5, 0.5]]] * 2), None)
    verdict = check_accept(
        put, logits, draft, temperature=1, top_k=3, uniforms=[[0, 0.3], [0, 0.5]]
    )
    assert verdict.tokens.tolist() == [[0, -1], [3, -1]]


@pytest.mark.parametrize("name", FILTERS)
def test_two_tokens_are_distributed_as_two_plain_draws(rng, name):
    """The target's logits depend on the row alone, but its penalties on the first token too."""
    lanes, vocabulary, options = 4096, 10, FILTERS[name] | {"temperature": 1.3}
    logits, counts = normal(rng, (3, vocabulary), scale=0.7), ints(np.arange(vocabulary) == 4)

    def chances(row, counts):
        """What evenly spread uniforms draw."""
        spread = (np.arange(2000) + 0.5) / 2000
        rows = np.broadcast_to(row, (2000, vocabulary))
        tokens = ops.sample(
            rows, uniforms=floats(spread), counts=np.broadcast_to(counts, rows.shape), **options
        )
        return np.bincount(tokens, minlength=vocabulary) / 2000

    first = chances(logits[0], counts)
    second = [chances(logits[1], counts + row) for row in np.eye(vocabulary, dtype=np.int32)]

    def pairs():
        q = rng.dirichlet(np.full(vocabulary, 3.0))
        draft = ops.Draft(
            ints(rng.choice(vocabulary, (lanes, 2), p=q)),
            np.broadcast_to(ints(range(vocabulary)), (lanes, 2, vocabulary)),
            np.broadcast_to(floats(q), (lanes, 2, vocabulary)),
            None,
        )
        rows, seen = np.tile(logits, (lanes, 1, 1)), np.tile(counts, (lanes, 1))
        uniforms = rng.random((lanes, 4), np.float32)
        verdict = ops.accept(rows, draft, uniforms=uniforms[:, :3], counts=seen, **options)
        assert set(verdict.keep) == {1, 2, 3}
        # A lane that emitted one token goes on as the next round would.
        seen[np.arange(lanes), verdict.tokens[:, 0]] += 1
        later = ops.sample(rows[:, 1], uniforms=uniforms[:, 3], counts=seen, **options)
        following = np.where(verdict.keep > 1, verdict.tokens[:, 1], later)
        return verdict.tokens[:, 0] * vocabulary + following

    assert_distributed(np.concatenate([pairs(), pairs()]), (first[:, None] * second).ravel())
