"""The three ops together."""

import numpy as np

from metalrt import ops, reference
from metalrt._cases import arrays_in
from tests.ops.sampling.support import floats, ints
from tests.ops.speculation.support import sampling, selector_inputs
from tests.support.arrays import get


def play(module, selector, target, cost, drawing, checking, **options):
    """One round, by `ops` or by `reference`."""
    draft = module.dflash2_select(*selector, **drawing, **options)
    rows = module.verify_rows(draft.confidence, cost)
    return draft, rows, module.accept(target(draft), draft, rows=rows, **checking)


def round_inputs(rng, lanes=4, rows=6):
    selector = selector_inputs(rng, lanes, rows, 1500, 16)
    selector[0][...] *= 3
    target = floats(np.roll(selector[0], -1, axis=1) + rng.standard_normal(selector[0].shape))
    cost = floats(1 + 0.03 * np.arange(lanes * rows + 1))
    return selector, target, cost, sampling(rng, lanes, rows - 1), sampling(rng, lanes, rows)


def play_fixed(module, selector, target, *rest):
    return play(module, selector, lambda draft: target, *rest)


def assert_same_round(played, inputs):
    _, rows, verdict = get(played)
    _, expected_rows, expected = play_fixed(reference, *inputs)
    np.testing.assert_array_equal(rows, expected_rows)
    np.testing.assert_array_equal(verdict.tokens, expected.tokens)
    assert verdict.keep.max() > 1


def test_chains_on_the_device_with_no_wait(dev, put, rng):
    inputs = round_inputs(rng)
    on_device = put(inputs)
    waits = dev.counters.waits
    played = play_fixed(ops, *on_device)
    assert dev.counters.waits == waits
    assert_same_round(played, inputs)


def test_a_captured_round_follows_its_buffers(dev, put, rng):
    buffers = put(round_inputs(rng))
    with dev.capture() as graph:
        played = play_fixed(ops, *buffers)
    for _ in range(2):
        inputs = round_inputs(rng)
        for buffer, array in zip(arrays_in(buffers), arrays_in(inputs), strict=True):
            buffer.copy_from(array)
        graph.replay()
        assert_same_round(played, inputs)


def test_numpy_arrays_give_numpy_arrays(rng):
    inputs = round_inputs(rng)
    played = play_fixed(ops, *inputs)
    assert type(played[2].tokens) is np.ndarray
    assert_same_round(played, inputs)


def chi_square_score(counts, probabilities):
    """Pearson's statistic for each row of counts, summed, in standard deviations above its mean."""
    expected = counts.sum(-1, keepdims=True) * probabilities
    assert not counts[expected == 0].any()
    cells = expected > 0
    statistic = ((counts - expected)[cells] ** 2 / expected[cells]).sum()
    freedom = cells.sum() - cells.any(-1).sum()
    return (statistic - freedom) / np.sqrt(2 * freedom)


def test_sampled_tokens_follow_the_target(dev, put, rng):
    """The target is a Markov chain, so each emitted token is a draw from its predecessor's row."""
    vocabulary, rows, width, temperature = 7, 4, 4, 0.7
    # The simulator is thousands of times slower than any real device.
    lanes, rounds = (256, 5) if dev.kind == "metal" else (1024, 60)
    chain = floats(rng.normal(0, 0.7, (vocabulary, vocabulary)))
    chain[np.arange(vocabulary), rng.permutation(vocabulary)] = -np.inf
    probabilities = np.exp(chain / np.float64(temperature))
    probabilities /= probabilities.sum(-1, keepdims=True)
    _, _, *codebooks, anchors = selector_inputs(rng, lanes, rows, vocabulary, 8)
    cost = floats(1 + 0.17 * np.arange(lanes * rows + 1) / lanes)

    def target(draft):
        return put(chain[np.column_stack([anchors, get(draft.tokens)])])

    counts = np.zeros((rows, vocabulary, vocabulary))
    drafted, limits, codebooks = np.zeros((vocabulary, vocabulary)), set(), put(tuple(codebooks))
    for _ in range(rounds):
        logits, hidden, *_ = selector_inputs(rng, lanes, rows, vocabulary, 8)
        selector = (*put((logits / 4, hidden)), *codebooks, put(anchors))
        drawing, checking = (
            {"temperature": temperature, "uniforms": put(rng.random((lanes, n), np.float32))}
            for n in (rows - 1, rows)
        )
        played = play(ops, selector, target, put(cost), drawing, checking, candidates=width)
        draft, limit, verdict = get(played)
        path = np.column_stack([anchors, verdict.tokens])
        lane, position = np.nonzero(verdict.tokens >= 0)
        np.add.at(counts, (position, path[lane, position], path[lane, position + 1]), 1)
        np.add.at(drafted, (anchors, draft.tokens[:, 0]), 1)
        limits |= set(limit)
        anchors = ints(verdict.anchors)

    assert len(limits) > 2, "verify_rows should treat lanes differently"
    assert counts[2].any(), "some lanes should accept several drafts"
    assert chi_square_score(drafted * (probabilities > 0), probabilities) > 20, "too easy a draft"
    assert chi_square_score(counts.sum(0), probabilities) < 4
    assert chi_square_score(counts[1], probabilities) < 4
