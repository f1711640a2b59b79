"""A sequence stays right under Ctrl-C, threads and its neighbours' failures."""

import concurrent.futures
import itertools
import threading

import numpy as np
import pytest

import metalrt
from metalrt import models
from metalrt.models._constraint import Matcher
from tests.models import checkpoints
from tests.models.decoding import (
    VOCABULARY,
    assert_goes_on_as_new,
    assert_nothing_leaked,
    finish,
    fresh,
    prompt,
    tiny,
)
from tests.models.scheduling.support import interrupt_at
from tests.support.arrays import assert_close

CPU = metalrt.device("cpu")
SETTINGS = models.Sampling(1.0, presence_penalty=2.0, seed=1)


def everything(_):
    return np.ones(VOCABULARY, bool)


def interrupt_everywhere(model, rng, every, constraint=None):
    """One decoder goes through the same calls again and again, each time cut at a later line."""
    decoder, places = model.decoder(sequences=3, context=96), set()
    decoder._runner._ahead = True
    ids = prompt(rng, 82)
    judge = tiny(CPU)
    text = ids + list(fresh(judge).generate(ids, 12, SETTINGS, []))
    logits = fresh(judge).feed(text, all_logits=True)
    for line in itertools.count(0, every):
        first, second, child = decoder.sequence(), decoder.sequence(), None
        with interrupt_at(line) as place:
            first.start(ids, 5, SETTINGS, [], logprobs=1, constraint=constraint)
            second.feed(ids[:80])
            decoder.step(), decoder.step()
            child = first.fork()
            next(second.generate(ids[80:], 3, SETTINGS, []))
            child.truncate(70)
        if not place:
            return places
        places.update(place)
        while not first.done:
            decoder.step()
        assert len(first.tokens) in (0, 87) and len(first.logprobs) == len(first.tokens[82:])
        for sequence in filter(None, (first, second, child)):
            length = len(sequence.tokens)
            assert sequence.tokens == text[:length]
            assert_close(sequence.feed(text[length : length + 1]), logits[length], 1e-4)
            sequence.close()
        assert_nothing_leaked(decoder)


def test_ctrl_c_at_any_line_loses_nothing(rng):
    assert len(interrupt_everywhere(tiny(CPU), rng, every=3)) > 300


def test_ctrl_c_between_the_halves_of_a_constrained_round_loses_nothing(rng):
    assert len(interrupt_everywhere(tiny(CPU), rng, 7, everything)) > 150


def test_ctrl_c_loses_nothing_on_a_gpu(cuda, rng):
    assert len(interrupt_everywhere(tiny(cuda), rng, every=7)) > 150


def test_a_sequence_that_is_dropped_gives_its_slot_back():
    decoder = tiny(CPU).decoder(context=8)
    decoder.sequence().feed([1])
    next(decoder.sequence().generate([1]))
    decoder.sequence()
    assert_nothing_leaked(decoder)


def test_threads_share_a_decoder(dev, rng):
    prompts = [prompt(rng, 2 + i) for i in range(4)]
    decoder = tiny(dev).decoder(sequences=4, context=16)

    def answer(ids):
        with decoder.sequence() as sequence:
            sequence.feed(ids[:1])
            return list(sequence.generate(ids[1:], 5, SETTINGS, []))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(answer, prompts))
    assert answers == [list(fresh(tiny(CPU)).generate(ids, 5, SETTINGS, [])) for ids in prompts]
    assert_nothing_leaked(decoder)


def test_a_waiting_thread_goes_before_one_that_calls_again():
    engine, order = tiny(CPU).decoder(context=8)._engine, []
    other = threading.Thread(target=engine.call, args=[lambda: order.append("other")])

    def hold_until_it_waits():
        other.start()
        while engine._turnstile.acquire(blocking=False):
            engine._turnstile.release()
            other.join(0.001)

    engine.call(hold_until_it_waits)
    engine.call(lambda: order.append("again"))
    other.join()
    assert order == ["other", "again"]


def test_a_bias_that_leaves_no_token_is_named_and_spares_the_sequence():
    sequence, banned = fresh(tiny(CPU)), models.Sampling(logit_bias={5: -np.inf})
    with pytest.raises(metalrt.MetalRTError, match="logit_bias"):
        list(sequence.generate([1], 3, banned, constraint=lambda _: np.arange(VOCABULARY) == 5))
    assert_goes_on_as_new(tiny(CPU), sequence)


def test_step_raises_once_for_each_failure_and_spares_the_others(dev):
    def failing(generated):
        return np.ones(VOCABULARY // (2 - len(generated)), bool).repeat(2)[:VOCABULARY]

    decoder = tiny(dev).decoder(sequences=3, context=16)
    spared, *doomed = (decoder.sequence() for _ in range(3))
    spared.start([1], 6, stop=[])
    for sequence in doomed:
        sequence.start([2], 6, stop=[], constraint=failing)
    failed, shown = [], []
    while not all(sequence.done for sequence in (spared, *doomed)):
        try:
            shown += decoder.step().get(spared, [])
        except ZeroDivisionError as error:
            failed.append(error.sequence)
    assert failed == doomed and shown == list(fresh(tiny(CPU)).generate([1], 6, stop=[]))
    assert [(s.finish_reason, len(s.tokens)) for s in doomed] == [("error", 3)] * 2
    assert_goes_on_as_new(tiny(CPU), doomed[0])


def test_a_grammar_that_fails_as_it_is_asked_for_its_end_spares_the_others(monkeypatch):
    def fail(*_):
        raise ValueError("the constraint failed")

    model = models.load(checkpoints.tiny("llama", tokenizer=True), device=CPU)
    decoder = model.decoder(sequences=2, context=16)
    spared, doomed = decoder.sequence(), decoder.sequence()
    spared.start([1], 6, stop=[])
    doomed.start([2], 6, stop=[], constraint=models.Constraint.regex("a{9}"))
    monkeypatch.setattr(Matcher, "complete", fail)
    with pytest.raises(ValueError, match="the constraint failed") as info:
        finish(decoder, spared, doomed)
    finish(decoder, spared)
    assert info.value.sequence is doomed and spared.finish_reason == "length"


def test_a_prefill_that_cannot_allocate_costs_the_others_nothing(rng, monkeypatch):
    model = tiny(CPU)
    decoder = model.decoder(sequences=2, context=64)
    spared, doomed = decoder.sequence(), decoder.sequence()
    spared.start([1], 9, stop=[])
    decoder.step(), decoder.step()
    doomed.start(prompt(rng, 30))

    def refuse(*_):
        raise metalrt.AllocationError("out of memory")

    with monkeypatch.context() as patch, pytest.raises(metalrt.AllocationError) as info:
        patch.setattr(model._network, "forward", refuse)
        decoder.step()
    assert info.value.sequence is doomed and spared._progress == 3
    finish(decoder, spared)
    assert spared.tokens[1:] == list(fresh(model).generate([1], 9, stop=[]))
    assert_goes_on_as_new(model, doomed)


def test_a_constraint_cannot_use_its_own_decoder():
    sequence = fresh(tiny(CPU))
    with pytest.raises(RuntimeError, match="must not use the running decoder"):
        list(sequence.generate([1], constraint=lambda _: sequence.feed([1]) > 0))
    assert_goes_on_as_new(tiny(CPU), sequence)
