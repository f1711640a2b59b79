"""Speculation changes how fast tokens come, and never which."""

import numpy as np
import pytest

import metalrt
from metalrt import models, ops
from metalrt.models._drafters import lookup
from tests.models.decoding import (
    VOCABULARY,
    assert_goes_on_as_new,
    finish,
    fresh,
    prompt,
    tiny,
)


@pytest.fixture(scope="module")
def drafts(tmp_path_factory):
    """Folders of random drafts for the tiny hybrid, by version."""
    from tests.models.drafts import write_draft

    folders = {version: tmp_path_factory.mktemp("draft") for version in (1, 2)}
    for version, folder in folders.items():
        write_draft(folder, VOCABULARY, 64, 3, version)
    return folders


def test_lookup_continues_the_latest_match_and_trusts_a_longer_one_further():
    assert lookup.Lookup([1, 2, 3, 4, 9, 2, 3]).draft() == []
    assert lookup.Lookup([1, 2, 3, 4, 1, 2, 3, 5, 1, 2, 3]).draft() == [5]
    assert lookup.Lookup([*range(30), *range(12)]).draft() == list(range(12, 19))
    tokens = [1, 2] * 3
    index = lookup.Lookup(tokens)
    assert index.draft() == [1, 2]
    tokens += [1, 2, 1]
    assert index.draft() == [2, 1, 2, 1, 2]


def _drafting(monkeypatch, text):
    """Lookup drafts `text`, with an error at every fifth position."""
    guesses = [(token + (i % 5 == 0)) % VOCABULARY for i, token in enumerate(text)]
    monkeypatch.setattr(lookup.Lookup, "draft", lambda self: guesses[len(self._tokens) :][:5])


@pytest.mark.parametrize("penalty", [None, 1.5])
def test_greedy_lookup_gives_the_plain_text(dev, rng, monkeypatch, penalty):
    model, ids = tiny(dev), prompt(rng, 3)
    settings = models.Sampling(repetition_penalty=penalty)
    plain = list(fresh(model).generate(ids, 13, settings, stop=[]))
    _drafting(monkeypatch, ids + plain)
    decoder = model.decoder(context=32, draft="lookup")
    sequence = decoder.sequence()
    assert list(sequence.generate(ids, 13, settings, stop=[])) == plain
    assert (decoder.stats.rounds, decoder.stats.accepted) == (3, 9)
    assert decoder.stats.drafted > 9
    assert_goes_on_as_new(model, sequence)


def test_a_round_is_cut_at_a_stop_token_among_its_drafts(dev, rng, monkeypatch):
    model, ids, unique = tiny(dev), prompt(rng, 5), models.Sampling(presence_penalty=1e4)
    plain = list(fresh(model).generate(ids, 6, unique, stop=[]))
    _drafting(monkeypatch, ids + plain)
    sequence = model.decoder(context=32, draft="lookup").sequence()
    assert list(sequence.generate(ids, 9, unique, stop=[plain[2]])) == plain[:3]
    assert_goes_on_as_new(model, sequence)


@pytest.mark.parametrize("version", [1, 2])
def test_a_greedy_drafter_gives_the_plain_text_at_one_wait_a_round(dev, rng, drafts, version):
    model, prompts = tiny(dev), [prompt(rng, 4), prompt(rng, 2)]
    decoder = model.decoder(sequences=2, context=32, draft=drafts[version])
    sequences = [decoder.sequence() for _ in prompts]
    for sequence, ids in zip(sequences, prompts, strict=True):
        sequence.start(ids, 7, stop=[])
    for _ in range(3):
        decoder.step()
    before = dev.counters
    decoder.step()
    assert dev.counters.replays - before.replays == 1
    assert dev.counters.waits - before.waits == (dev.kind != "cpu")
    finish(decoder, *sequences)
    for sequence, ids in zip(sequences, prompts, strict=True):
        assert sequence.tokens == [*ids, *fresh(model).generate(ids, 7, stop=[])]
    assert_goes_on_as_new(model, sequences[0])


@pytest.mark.parametrize("version", [1, 2])
def test_rounds_leave_the_drafter_the_context_that_a_prefill_would(rng, drafts, version):
    model, hot = tiny(metalrt.device("cpu")), models.Sampling(temperature=4, seed=1)
    decoder = model.decoder(sequences=2, context=200, draft=drafts[version])
    drafted, fed = decoder.sequence(), decoder.sequence()
    list(drafted.generate(prompt(rng, 3), 150, hot, stop=[]))
    assert 0 < decoder.stats.accepted < decoder.stats.drafted
    drafted.feed([]), fed.feed(drafted.tokens)
    for cache in decoder._runner.passes.drafter.caches:
        pool = np.array(decoder._runner.caches.arrays[cache])
        first, second = (np.concatenate(pool[s._request.pages])[:153] for s in (drafted, fed))
        np.testing.assert_allclose(first, second, atol=1e-3)


@pytest.mark.parametrize("draft", ["lookup", 2])
@pytest.mark.parametrize("context", [2, 61, 64])
def test_drafts_stop_at_the_contexts_end(drafts, draft, context):
    model, ids = tiny(metalrt.device("cpu")), ([5, 6] * 30)[: max(context - 6, 1)]
    sequence = model.decoder(context=context, draft=drafts.get(draft, draft)).sequence()
    plain = fresh(model, context)
    assert list(sequence.generate(ids, None, stop=[])) == list(plain.generate(ids, None, stop=[]))
    np.testing.assert_array_equal(sequence.feed([]), plain.feed([]))


def test_a_block_of_more_than_16_rows_changes_no_bit_on_the_cpu(rng, tmp_path):
    from tests.models.drafts import write_draft

    write_draft(tmp_path, VOCABULARY, 64, 3, dflash_config={"block_size": 24})
    model, ids = tiny(metalrt.device("cpu")), prompt(rng, 5)
    sequence, plain = model.decoder(context=32, draft=tmp_path).sequence(), fresh(model)
    assert list(sequence.generate(ids, 4, stop=[])) == list(plain.generate(ids, 4, stop=[]))
    np.testing.assert_array_equal(sequence.feed([]), plain.feed([]))


FILTERS = {
    "temperature": {},
    "top_k": {"top_k": 6},
    "top_p": {"top_p": 0.5},
    "min_p": {"min_p": 0.3},
    "penalties": {
        "top_k": 6,
        "presence_penalty": 1.0,
        "repetition_penalty": 1.3,
        "frequency_penalty": 0.5,
    },
}


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("draft", ["lookup", 2])
def test_sampled_tokens_have_the_targets_distribution(drafts, monkeypatch, name, draft):
    assert _has_the_distribution(metalrt.device("cpu"), drafts.get(draft, draft), monkeypatch, name)


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("draft", ["lookup", 2])
def test_sampled_tokens_have_the_targets_distribution_on_a_gpu(
    cuda, drafts, monkeypatch, name, draft
):
    assert _has_the_distribution(cuda, drafts.get(draft, draft), monkeypatch, name)


def test_a_greedy_verdict_would_not_have_it(monkeypatch):
    accept = ops.accept
    monkeypatch.setattr(ops, "accept", lambda logits, draft, **_: accept(logits, draft))
    assert not _has_the_distribution(metalrt.device("cpu"), "lookup", monkeypatch, "temperature")


@pytest.mark.parametrize("name", ["top_p", "penalties"])
def test_a_seed_and_its_drafts_give_the_tokens_that_they_give_on_the_cpu(gpu, monkeypatch, name):
    """The simulator is too slow for statistics, but the uniforms are the same on every device."""
    judge, runs = tiny(metalrt.device("cpu")), []
    monkeypatch.setattr(
        lookup.Lookup, "draft", lambda self: list(fresh(judge).generate(self._tokens, 2, stop=[]))
    )
    for model in (judge, tiny(gpu)):
        decoder = model.decoder(sequences=3, context=16, draft="lookup")
        sequences = [decoder.sequence() for _ in range(3)]
        for seed, sequence in enumerate(sequences):
            sequence.start([5], 7, models.Sampling(0.3, **FILTERS[name], seed=seed), stop=[])
        runs.append(finish(decoder, *sequences))
        assert 0 < decoder.stats.accepted < decoder.stats.drafted
    assert runs[0] == runs[1]


def _has_the_distribution(dev, draft, monkeypatch, name, count=400):
    """Under the target, a token's place in the cumulative distribution is uniform."""
    model, settings = tiny(dev), {"temperature": 0.7, **FILTERS[name]}
    judge, places = tiny(metalrt.device("cpu")), []
    # Drafting the likeliest token is what would bias a wrong rule most.
    monkeypatch.setattr(
        lookup.Lookup, "draft", lambda self: list(scout(self._tokens).generate([], 2, stop=[]))
    )
    scouts = [fresh(judge, 16)]

    def scout(tokens):
        scouts[0].close()
        scouts[0] = sequence = scouts[0]._decoder.sequence()
        sequence.feed(tokens)
        return sequence

    decoder = model.decoder(context=16, draft=draft)
    jitter = np.random.default_rng(0)
    for seed in range(count // 4):
        sequence = decoder.sequence()
        new = list(sequence.generate([5], 5, models.Sampling(**settings, seed=seed), stop=[]))
        sequence.close()
        logits = scout([5]).feed(new, all_logits=True)
        for i in range(1, len(new)):
            chances = _distribution(logits[i - 1], [5], new[:i], **settings)
            assert chances[new[i]] > 0
            likelier = chances[chances > chances[new[i]]].sum()
            places.append(likelier + jitter.random() * chances[new[i]])
    # Kolmogorov and Smirnov's test, at a level of 1e-4.
    gaps = np.abs(np.sort(places) - (np.arange(count) + 0.5) / count)
    return gaps.max() < 2.23 / count**0.5


def _distribution(logits, given, earlier, temperature, top_k=None, top_p=1, min_p=0, **penalties):
    logits, seen = logits.astype(np.float64), list({*given, *earlier})
    factor = penalties.get("repetition_penalty", 1)
    logits[seen] *= np.where(logits[seen] > 0, 1 / factor, factor)
    logits[list(set(earlier))] -= penalties.get("presence_penalty", 0)
    np.subtract.at(logits, earlier, penalties.get("frequency_penalty", 0))
    order = np.argsort(-logits, kind="stable")[:top_k]
    weights = np.exp((logits[order] - logits.max()) / temperature)
    kept = (np.cumsum(weights) - weights < top_p * weights.sum()) & (weights >= min_p)
    chances = np.zeros(len(logits))
    chances[order[kept]] = weights[kept] / weights[kept].sum()
    return chances
