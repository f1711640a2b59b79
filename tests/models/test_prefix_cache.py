"""The prefix cache: what a sequence need not compute, and that this changes no answer."""

import numpy as np
import pytest

import metalrt
from metalrt import models
from metalrt.models._decoding.snapshots import Markers
from metalrt.models._drafters import lookup
from tests.models import checkpoints
from tests.models.decoding import KINDS, finish, fresh, prompt, small_chunks, tiny
from tests.support.arrays import assert_close

CPU = metalrt.device("cpu")


def feed(decoder, ids):
    """The logits of a new sequence, and how many of its tokens were cached."""
    with decoder.sequence() as sequence:
        return sequence.feed(ids), sequence.cached_tokens


def snapshots(decoder):
    decoder._engine.call(lambda: None)
    return sorted(position for _, position in decoder._runner.pool._snapshots.values())


@pytest.mark.parametrize("name", KINDS)
def test_the_same_prompt_twice(dev, rng, monkeypatch, name):
    small_chunks(monkeypatch, dev, 24)
    decoder, ids = tiny(dev, name).decoder(context=200), prompt(rng, 82)
    (missed, none), (hit, cached) = feed(decoder, ids), feed(decoder, ids)
    assert (none, cached) == (0, 81 if name == "llama" else 64)
    assert_close(hit, missed, 1e-5)


@pytest.mark.parametrize("name", ["qwen3_5", "mistral"])
def test_a_prompt_resumes_from_the_last_snapshot_before_it_differs(rng, monkeypatch, name):
    small_chunks(monkeypatch, CPU, 64)
    model, ids = tiny(CPU, name), prompt(rng, 150)
    decoder = model.decoder(sequences=2, context=400)
    feed(decoder, ids[:90]), feed(decoder, ids)
    assert snapshots(decoder) == [64, 128]
    ids[100] = 0
    logits, cached = feed(decoder, ids)
    assert cached == 64
    np.testing.assert_array_equal(logits, fresh(model, 400).feed(ids))


@pytest.mark.parametrize("name", [*KINDS, "qwen3_5_moe", "gemma4_e2b", "smollm2"])
def test_a_hit_has_the_bits_of_a_miss_on_the_cpu(rng, monkeypatch, name):
    small_chunks(monkeypatch, CPU, 128)
    model = (
        models.load(checkpoints.smollm2("Q8_0")) if name == "smollm2" else tiny(CPU, name, "Q8_0")
    )
    ids, decoder = prompt(rng, 300), model.decoder(sequences=2, context=400)
    cached = []
    for length in (10, 20, 65, 100, 129, 144, 145, 193, 257, 300, 130)[
        :: 3 if name == "smollm2" else 1
    ]:
        logits, count = feed(decoder, ids[:length])
        np.testing.assert_array_equal(logits, fresh(model, 400).feed(ids[:length]))
        cached.append(count)
    assert max(cached) >= 128


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "lfm2", "mistral", "qwen4"])
def test_a_chat_resumes_where_a_message_ends_with_the_same_bits(rng, monkeypatch, name):
    small_chunks(monkeypatch, CPU, 128)
    model, ids = tiny(CPU, name, "Q8_0"), prompt(rng, 300)
    monkeypatch.setitem(vars(model), "_markers", Markers({0}))
    ids[36] = ids[128] = ids[214] = 0
    decoder, expected = model.decoder(sequences=2, context=400), fresh(model, 400).feed(ids, True)
    for length, cached in (133, 0), (216, 129), (300, 215), (60, 37):
        logits, count = feed(decoder, ids[:length])
        np.testing.assert_array_equal(logits, expected[length - 1])
        assert count == cached


@pytest.mark.parametrize("name", KINDS)
def test_an_answer_is_cached_too(dev, rng, monkeypatch, name):
    small_chunks(monkeypatch, dev, 24)
    decoder = tiny(dev, name).decoder(context=200)
    with decoder.sequence() as sequence:
        list(sequence.generate(prompt(rng, 63), 5, stop=[]))
        ids = sequence.tokens + prompt(rng, 3)
    logits, cached = feed(decoder, ids)
    assert cached == 67
    assert_close(logits, fresh(tiny(CPU, name)).feed(ids), 1e-4)


@pytest.mark.parametrize("cut", ["abandoned", "truncated"])
def test_a_cut_answer_leaves_no_snapshot_beyond_its_tokens(rng, monkeypatch, cut):
    model, ids = tiny(CPU), prompt(rng, 90)
    text = ids + list(fresh(model).generate(ids, 20, stop=[]))
    monkeypatch.setattr(lookup.Lookup, "draft", lambda self: [*text[len(self._tokens) :][:5], 0])
    decoder = model.decoder(context=256, draft="lookup")
    sequence = decoder.sequence()
    tokens = sequence.generate(ids, 20, stop=[])
    assert [next(tokens) for _ in range(3)] == text[90:93] and len(sequence._request.tokens) > 94
    tokens.close() if cut == "abandoned" else sequence.truncate(92)
    assert max(snapshots(decoder)) <= len(sequence.tokens) <= 93
    np.testing.assert_allclose(sequence.feed([]), fresh(model).feed(sequence.tokens), atol=1e-4)


def test_a_window_survives_rejected_drafts(dev, rng, monkeypatch):
    """After 20 tokens, and again when its ring has wrapped: 4 rows, of which 1 is kept."""
    small_chunks(monkeypatch, dev, 24)
    monkeypatch.setattr(lookup.Lookup, "draft", lambda self: [0, 0, 0])
    decoder, judge = tiny(dev, "mistral").decoder(context=300, draft="lookup"), tiny(CPU, "mistral")
    sequence = decoder.sequence()
    for length in (19, 102):
        list(
            sequence.generate(prompt(rng, length), 5, models.Sampling(logit_bias={0: -np.inf}), [])
        )
        assert_close(sequence.feed([]), fresh(judge).feed(sequence.tokens), 1e-4)
    assert decoder.stats.drafted and not decoder.stats.accepted


def test_a_window_takes_no_more_memory_for_a_longer_context():
    model = tiny(CPU, "mistral")
    assert model.decoder(context=1000).memory == model.decoder(context=100_000).memory


def test_pages_that_were_evicted_are_computed_again(rng):
    model, first, second = tiny(CPU, "llama"), prompt(rng, 250), prompt(rng, 130)
    decoder = model.decoder(context=256)
    missed, _ = feed(decoder, first)
    feed(decoder, second)
    logits, cached = feed(decoder, first)
    assert cached == 64
    np.testing.assert_array_equal(logits, missed)


def test_forks_of_one_prompt_compute_it_once(rng):
    decoder, ids = tiny(CPU).decoder(sequences=3, context=400), prompt(rng, 300)
    sequences = [decoder.sequence() for _ in range(3)]
    for sequence in sequences:
        sequence.start(ids, 4, stop=[])
    first, *others = finish(decoder, *sequences)
    assert others == [first, first]
    assert [sequence.cached_tokens for sequence in sequences] == [0, 256, 256]


def test_more_memory_caches_more_chats(rng):
    model, prompts = tiny(CPU), [prompt(rng, 250) for _ in range(3)]
    decoder = model.decoder(context=256, memory=4 * model.decoder(context=256).memory)
    assert [feed(decoder, ids)[1] for ids in prompts * 2] == [0, 0, 0, 224, 224, 224]


def test_branches_from_one_prefix_do_not_supersede_each_other(rng):
    decoder, prefix = tiny(CPU).decoder(context=2000), prompt(rng, 144)
    branches = [prefix + prompt(rng, 186) for _ in range(4)]
    for ids in [*(prompt(rng, 100) for _ in range(3)), prefix, *branches]:
        feed(decoder, ids)
    assert [feed(decoder, ids)[1] for ids in branches] == [304] * 4


def test_a_snapshot_that_saves_much_outlasts_newer_ones_but_not_for_ever(rng):
    decoder, long = tiny(CPU).decoder(context=8000), prompt(rng, 1500)
    feed(decoder, long)
    for others, cached in (8, 1472), (20, 0):
        for _ in range(others):
            feed(decoder, prompt(rng, 100))
        assert feed(decoder, long)[1] == cached


def test_memory_is_a_budget(dev):
    model = tiny(dev)
    least, default = model._decoder_bytes(4, 1000)
    assert model.decoder(4, 1000).memory == model.decoder(4, 1000, memory=default).memory == default
    for memory in (least, (least + default) // 2, 3 * default):
        assert 0.9 * memory < model.decoder(4, 1000, memory=memory).memory <= memory
    with pytest.raises(ValueError, match=r"needs 0\.00\d+ GB .* but memory is 0\.000\d+ GB"):
        model.decoder(4, 1000, memory=least // 9)
    with pytest.raises(
        metalrt.AllocationError, match=r"take [\d,.]+ GB, and .* has [\d,.]+ GB free"
    ):
        model.decoder(1 << 14, 1 << 20)
