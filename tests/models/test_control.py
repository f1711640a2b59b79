"""What steers one sequence of a batch: log-probabilities, penalties, bias and constraints."""

import numpy as np
import pytest

import metalrt
from metalrt import models
from metalrt.models._drafters import lookup
from tests.models import checkpoints
from tests.models.decoding import (
    KINDS,
    VOCABULARY,
    assert_goes_on_as_new,
    finish,
    fresh,
    prompt,
    small_chunks,
    tiny,
)

CPU = metalrt.device("cpu")


def log_softmax(logits):
    logits = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def only(*tokens):
    return lambda _: np.isin(np.arange(VOCABULARY), tokens)


@pytest.mark.parametrize("draft", [None, "lookup"])
def test_log_probabilities_are_the_models_own(dev, rng, monkeypatch, draft):
    """Also those of tokens that were accepted from a draft, and whatever shaped the choice."""
    monkeypatch.setattr(lookup.Lookup, "draft", lambda self: [5, 5, 5])
    decoder, ids = tiny(dev).decoder(3, 32, draft), prompt(rng, 3)
    settings = models.Sampling(0.5, frequency_penalty=0.1, logit_bias={5: 20}, seed=0)
    shaped, plain, silent = sequences = [decoder.sequence() for _ in range(3)]
    shaped.start(ids, 6, settings, [], logprobs=3, constraint=only(5, 6))
    plain.start(ids, 6, stop=[], logprobs=0), silent.start(ids, 6, stop=[])
    finish(decoder, *sequences)
    assert silent.logprobs == [] and silent.tokens == plain.tokens
    assert bool(decoder.stats.accepted) == bool(draft)
    for sequence, count in ((shaped, 3), (plain, 0)):
        rows = log_softmax(fresh(tiny(CPU)).feed(sequence.tokens, True)[2:-1])
        assert [entry.token for entry in sequence.logprobs] == sequence.tokens[3:]
        for entry, row in zip(sequence.logprobs, rows, strict=True):
            assert entry.logprob == pytest.approx(row[entry.token], abs=1e-4)
            assert list(entry.top) == np.argsort(-row)[:count].tolist()
            assert list(entry.top.values()) == pytest.approx(row[list(entry.top)], abs=1e-4)


def test_log_probabilities_are_only_those_of_the_tokens_shown(dev):
    sequence = fresh(tiny(dev))
    tokens = sequence.generate([1], 9, stop=[], logprobs=20)
    seen = [next(tokens), next(tokens)]
    assert [(entry.token, len(entry.top)) for entry in sequence.logprobs] == [(t, 20) for t in seen]


@pytest.mark.parametrize("draft", [None, "lookup"])
def test_penalties_count_the_answer_and_repetition_the_prompt_too(dev, rng, monkeypatch, draft):
    monkeypatch.setattr(lookup.Lookup, "draft", lambda self: [3, 3, 4])
    allowed, ids, new = [3, 4, 5], [4, 9], []
    for _ in range(7):
        logits = fresh(tiny(CPU)).feed(ids + new)[allowed]
        counts = np.array([new.count(token) for token in allowed])
        seen = np.isin(allowed, ids + new)
        logits = np.where(seen, np.where(logits > 0, logits / 3, logits * 3), logits)
        new.append(allowed[np.argmax(logits - 0.2 * (counts > 0) - 0.7 * counts + [1, 0, 0])])
    penalties = {"repetition_penalty": 3, "presence_penalty": 0.2, "frequency_penalty": 0.7}
    settings = models.Sampling(logit_bias={3: 1}, **penalties)
    sequence = tiny(dev).decoder(1, 16, draft).sequence()
    assert list(sequence.generate(ids, 7, settings, [], constraint=only(*allowed))) == new


def test_a_drafters_tokens_meet_the_constraint(dev, tmp_path):
    from tests.models.drafts import write_draft

    def counting(generated):
        return np.arange(VOCABULARY) % 3 == len(generated) % 3

    write_draft(tmp_path, VOCABULARY, 64, 3)
    sequence = tiny(dev).decoder(1, 16, tmp_path).sequence()
    plain = fresh(tiny(CPU)).generate([1], 6, stop=[], constraint=counting)
    assert list(sequence.generate([1], 6, stop=[], constraint=counting)) == list(plain)


def test_a_complete_grammar_ends_a_run_that_has_no_stop_tokens(monkeypatch):
    model = models.load(checkpoints.tiny("llama", tokenizer=True))
    monkeypatch.setattr(lookup.Lookup, "draft", lambda self: model.tokenizer.encode("z") * 4)
    for draft in (None, "lookup"):
        sequence = model.decoder(1, 32, draft).sequence()
        new = list(sequence.generate([1], 20, stop=[], constraint=models.Constraint.regex("zzz")))
        assert (model.tokenizer.decode(new), sequence.finish_reason) == ("zzz", "stop")


@pytest.mark.parametrize("name", KINDS)
def test_score_gives_each_tokens_log_probability(dev, rng, monkeypatch, name):
    small_chunks(monkeypatch, dev, 20)
    ids, sequence = prompt(rng, 30), fresh(tiny(dev, name))
    rows = log_softmax(fresh(tiny(CPU, name)).feed(ids, all_logits=True))
    scores = np.concatenate([sequence.score(part) for part in (ids[:25], [], ids[25:27])])
    scores = np.append(scores, sequence.score(ids[27:], logprobs=2))
    assert scores.dtype == np.float32 and sequence.tokens == ids and np.isnan(scores[0])
    np.testing.assert_allclose(scores[1:], rows[np.arange(29), ids[1:]], atol=1e-4)
    assert [next(iter(entry.top)) for entry in sequence.logprobs] == rows[26:29].argmax(1).tolist()


def perplexities(model, kind):
    """Ours by `score`, and that of transformers in float32 with the same weights."""
    tokens, logits = checkpoints.smollm2_expected(kind)
    expected = log_softmax(logits)[np.arange(len(tokens) - 1), tokens[1:]]
    return np.exp(-fresh(model, len(tokens)).score(tokens)[1:].mean()), np.exp(-expected.mean())


def test_smollm2s_perplexity_is_that_of_transformers():
    ours, theirs = perplexities(models.load(checkpoints.SMOLLM2), "bfloat16")
    assert ours == pytest.approx(theirs, rel=1e-3)


def test_a_quantised_smollm2s_perplexity_is_that_of_transformers(hardware):
    """Its products round their inputs: to bfloat16 on a GPU, and to 8 bits on the CPU."""
    ours, theirs = perplexities(models.load(checkpoints.smollm2("Q4_0"), device=hardware), "Q4_0")
    assert ours == pytest.approx(theirs, rel=2**-6 if hardware.kind == "cpu" else 2**-8)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("length", [0, 1, 64, 70, 199, 200])
def test_truncate_keeps_the_first_tokens(rng, monkeypatch, name, length):
    small_chunks(monkeypatch, CPU, 64)
    model, ids = tiny(CPU, name), prompt(rng, 200)
    sequence = fresh(model, 400)
    sequence.feed(ids)
    sequence.truncate(length)
    assert sequence.tokens == ids[:length]
    assert_goes_on_as_new(model, sequence)


def test_finish_reasons():
    decoder = tiny(CPU).decoder(context=8)
    with decoder.sequence() as sequence:
        assert sequence.finish_reason is None
        tokens = sequence.generate([1], 2, stop=[])
        assert [sequence.finish_reason for _ in tokens] == [None, "length"]
        list(sequence.generate([], 2, stop=range(VOCABULARY)))
        assert sequence.finish_reason == "stop"
        sequence.start([], None, stop=[])
        assert sequence.finish_reason is None
        finish(decoder, sequence)
        assert sequence.finish_reason == "length"


def test_a_fork_has_no_finish_reason():
    sequence = tiny(CPU).decoder(sequences=2, context=8).sequence()
    list(sequence.generate([1], 2, stop=[]))
    assert (sequence.finish_reason, sequence.fork().finish_reason) == ("length", None)
