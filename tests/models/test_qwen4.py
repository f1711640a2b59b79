"""Qwen4 in the decoder, against transformers, far beyond its indexer's budget."""

import itertools
import os

import numpy as np
import pytest

import metalrt
from metalrt import models, ops
from metalrt.models._drafters import lookup
from tests.models import checkpoints
from tests.models.decoding import VOCABULARY, finish, fresh, prompt, small_chunks, tiny

CPU = metalrt.device("cpu")
PROMPT, ANSWER = 85, 14
each_type = pytest.mark.parametrize("name", ["qwen4_exp", "qwen4_moe", "qwen4"])


def answer(name):
    """A prompt with transformers' greedy answer, and its logits after each of those tokens."""
    with np.load(checkpoints.tiny(name).with_name("answer.npz")) as saved:
        return saved["tokens"].tolist(), saved["logits"]


def assert_logits(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def assert_answers(sequence, name):
    """Its last run gave the rest of transformers' answer, with the same probabilities."""
    tokens, logits = answer(name)
    assert sequence.tokens == tokens
    rows = logits[-1 - len(sequence.logprobs) : -1]
    best = rows.max(-1) - np.logaddexp.reduce(rows, axis=-1)
    assert_logits([entry.logprob for entry in sequence.logprobs], best)


def with_errors(tokens):
    return [(token + (i % 5 == 0)) % VOCABULARY for i, token in enumerate(tokens)]


@each_type
def test_prefill_a_cache_hit_and_rejected_drafts(dev, monkeypatch, name):
    (tokens, logits), decoder = answer(name), tiny(dev, name).decoder(context=128, draft="lookup")
    guesses = with_errors(tokens)
    monkeypatch.setattr(lookup.Lookup, "draft", lambda self: guesses[len(self._tokens) :][:5])
    with decoder.sequence() as first:
        assert_logits(first.feed(tokens[:82], all_logits=True), logits[:82])
    with decoder.sequence() as second:
        list(second.generate(tokens[:PROMPT], ANSWER, stop=[], logprobs=0))
        assert second.cached_tokens >= 64
        assert 0 < decoder.stats.accepted < decoder.stats.drafted
        assert_answers(second, name)
        assert_logits(second.feed([]), logits[-1])


@each_type
def test_forks_within_a_block_in_a_ragged_batch(rng, monkeypatch, name):
    small_chunks(monkeypatch, CPU, 26)
    (tokens, logits), decoder = answer(name), tiny(CPU, name).decoder(sequences=4, context=128)
    parent, stranger = decoder.sequence(), decoder.sequence()
    parent.feed(tokens[:66])
    early, other = parent.fork(), parent.fork()
    other.start(prompt(rng, 3), 5, stop=[])  # another end for the block that all three had begun
    stranger.start(prompt(rng, 7), 30, stop=[])
    early.start(tokens[66:PROMPT], ANSWER, stop=[], logprobs=0)
    parent.start(tokens[66 : PROMPT + 3], ANSWER - 3, stop=[], logprobs=0)
    finish(decoder, parent, early, other, stranger)
    assert_answers(early, name), assert_answers(parent, name)
    parent.truncate(71)
    assert_logits(parent.feed(tokens[71:74], all_logits=True), logits[71:74])


def test_several_sequences_in_each_pass(dev):
    (tokens, _), decoder = answer("qwen4_exp"), tiny(dev, "qwen4_exp").decoder(3, context=64)
    sequences = [decoder.sequence() for _ in range(3)]
    for sequence, length in zip(sequences, (2, 19, 5), strict=True):
        sequence.start(tokens[length : 2 * length], 4, stop=[], logprobs=0)
    finish(decoder, *sequences)
    for sequence in sequences:
        alone = fresh(tiny(CPU, "qwen4_exp")).score(sequence.tokens)
        assert_logits([entry.logprob for entry in sequence.logprobs], alone[-4:])


class Scripted:
    """A `DeviceDrafter` that looks its three guesses up by position, inside the round's graph."""

    rows, stepwise, caches, target_layers = 4, False, (), (0,)

    def __init__(self, dev, tokens):
        windows = np.lib.stride_tricks.sliding_window_view(tokens[1:] + [0] * 34, 32)
        self.table = ops.Weight.from_array(windows.astype(np.float32), device=dev)
        self.ones = dev.array(np.ones((1, 3, 1), np.float32))

    def observe(self, tokens, features, ctx):
        assert features.shape == (*tokens.shape, 64)

    def propose(self, anchors, ctx, temperature=None, uniforms=None):
        tokens = ops.embedding(ctx._start_pos, self.table)[:, :3].astype("int32")
        return ops.Draft(tokens, tokens[..., None], self.ones, self.ones[..., 0])


@pytest.mark.parametrize("constrained", [False, True])
def test_the_table_is_read_for_guesses_made_on_the_device(dev, monkeypatch, constrained):
    tokens, _ = answer("qwen4_exp")
    monkeypatch.setattr("metalrt.models._model.open_drafter", lambda drafter, _: drafter)
    decoder = tiny(dev, "qwen4_exp").decoder(context=128, draft=Scripted(dev, with_errors(tokens)))
    sequence = decoder.sequence()
    anything = (lambda _: np.ones(VOCABULARY, bool)) if constrained else None
    list(sequence.generate(tokens[:PROMPT], ANSWER, stop=[], logprobs=0, constraint=anything))
    assert 0 < decoder.stats.accepted < decoder.stats.drafted
    assert_answers(sequence, "qwen4_exp")


@pytest.mark.parametrize(("name", "ahead"), [("qwen4", 1), ("qwen4_exp", 0)])
def test_a_token_is_one_replay_and_one_wait_with_the_indexer_inside(gpu, name, ahead):
    decoder = tiny(gpu, name).decoder(context=64)
    tokens = decoder.sequence().generate([3, 4], 9, stop=[])
    next(tokens), next(tokens)
    before = gpu.counters
    assert len(list(itertools.islice(tokens, 4))) == 4
    assert (gpu.counters.replays - before.replays, gpu.counters.waits - before.waits) == (4, 4)
    assert len(decoder._engine._flights) == ahead
    ((drafting, graph, choosing),) = decoder._runner.rounds._graphs.values()
    assert drafting is None and choosing is None
    kernels = " ".join(itertools.chain(*graph._stage_names()))
    assert "block_keys" in kernels and "indexer" in kernels


def test_a_hit_has_the_bits_of_a_miss_on_the_cpu(rng):
    model, ids = tiny(CPU, "qwen4_exp", "Q8_0"), prompt(rng, 150)
    decoder = model.decoder(context=256)
    with decoder.sequence() as first:
        first.feed(ids[:100])
    with decoder.sequence() as second:
        np.testing.assert_array_equal(second.feed(ids), fresh(model).feed(ids))
        assert second.cached_tokens == 80


def test_a_table_that_is_cut_short_in_use_is_an_error(tmp_path):
    path = tmp_path / "model.gguf"
    path.write_bytes(whole := checkpoints.converted("qwen4_exp", "f32.gguf").read_bytes())
    written = path.stat().st_mtime_ns
    tokens, _ = answer("qwen4_exp")
    decoder = models.load(path, device=CPU).decoder(context=128)
    with decoder.sequence() as sequence:
        generated = sequence.generate(tokens[:PROMPT], ANSWER, stop=[])
        next(generated)
        path.write_bytes(b"")
        with pytest.raises(ValueError, match=r"model\.gguf: truncated"):
            list(generated)
    path.write_bytes(whole)
    with pytest.raises(ValueError, match="overwritten while it was in use"):
        decoder.sequence().feed(tokens[:PROMPT])
    os.utime(path, ns=(written, written))
    assert list(decoder.sequence().generate(tokens[:PROMPT], ANSWER, stop=[])) == tokens[PROMPT:]
