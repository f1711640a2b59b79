"""One sequence: feeding, generating, stopping, forking, and what each costs."""

import gc
import itertools
import tracemalloc
import weakref

import numpy as np
import psutil
import pytest

import metalrt
from metalrt import models, ops
from metalrt.models._layers import transformer
from tests.metal import standin
from tests.models import checkpoints
from tests.models.decoding import (
    VOCABULARY,
    assert_goes_on_as_new,
    assert_nothing_leaked,
    finish,
    fresh,
    prompt,
    small_chunks,
    tiny,
)
from tests.support.arrays import assert_close
from tests.support.processes import environment, run_code

WARM = models.Sampling(temperature=1.0, top_k=40, top_p=0.95, seed=3)


@pytest.fixture
def model():
    return tiny(metalrt.device("cpu"))


def test_greedy_tokens_are_the_best_logits(dev, rng):
    model, ids = tiny(dev), prompt(rng, 5)
    sequence = fresh(model)
    tokens = list(sequence.generate(ids, 6, stop=[]))
    assert sequence.tokens == ids + tokens and sequence.done
    assert fresh(model).feed(ids + tokens, all_logits=True)[4:-1].argmax(1).tolist() == tokens
    assert_goes_on_as_new(model, sequence)


def test_chunks_give_the_logits_of_every_row(model, rng, monkeypatch):
    ids = prompt(rng, 90)
    whole = fresh(model).feed(ids, all_logits=True)
    small_chunks(monkeypatch, metalrt.device("cpu"), 20)
    sequence = fresh(model)
    parts = [sequence.feed(ids[:47], all_logits=True), sequence.feed(ids[47:], all_logits=True)]
    assert_close(np.concatenate(parts), whole, 1e-5)
    assert_close(sequence.feed([]), whole[-1], 1e-5)
    assert sequence.feed([], all_logits=True).shape == (0, VOCABULARY)


def test_generating_goes_on_from_what_is_there(model, rng):
    ids, sequence = prompt(rng, 20), fresh(model)
    sequence.feed(ids)
    halves = [token for _ in range(2) for token in sequence.generate([], 5, WARM, stop=[])]
    assert halves == list(fresh(model).generate(ids, 10, WARM, stop=[]))


def test_it_ends_at_a_stop_token_which_it_keeps(dev, rng):
    model, ids = tiny(dev), prompt(rng, 3)
    free = list(fresh(model).generate(ids, 6, WARM, stop=[]))
    sequence = fresh(model)
    assert list(sequence.generate(ids, 6, WARM, [free[2]])) == free[: free.index(free[2]) + 1]
    assert sequence.tokens[-1] == free[2]
    assert_goes_on_as_new(model, sequence)


def test_it_ends_with_the_context(model, rng):
    sequence = fresh(model, context=64)
    assert len(list(sequence.generate(prompt(rng, 60), None, stop=[]))) == 4
    assert list(sequence.generate([], 3)) == [] == list(fresh(model).generate([1], 0))
    assert_close(sequence.feed([]), fresh(model).feed(sequence.tokens), 1e-5)


def test_seeds(model):
    def text(seed):
        return list(fresh(model).generate([1], 12, models.Sampling(5, seed=seed), stop=[]))

    assert text(2**64 - 1) == text(2**64 - 1) != text(2**32 - 1)
    assert text(None) != text(None)


def test_an_abandoned_loop_leaves_the_sequence_whole(dev, rng):
    model, ids = tiny(dev), prompt(rng, 4)
    sequence = fresh(model)
    seen = list(itertools.islice(sequence.generate(ids, 50, WARM, stop=[]), 3))
    assert sequence.done and sequence.tokens == ids + seen and sequence.finish_reason == "stop"
    assert_goes_on_as_new(model, sequence)


def test_a_loop_that_is_still_held_adds_nothing_to_the_tokens_that_were_read(dev, rng):
    sequence = fresh(tiny(dev))
    held = sequence.generate(prompt(rng, 4), 50, WARM, stop=[])
    next(held), next(held)
    before = sequence.tokens
    sequence.feed([7])
    assert sequence.tokens == [*before, 7] and list(held) == []


def test_a_loop_that_never_began_is_abandoned_too(model):
    decoder = model.decoder(context=8)
    sequence = decoder.sequence()
    sequence.generate([1, 2])
    assert sequence.done and decoder.step() == {} and sequence.tokens == [1, 2]


def test_a_decoders_memory_goes_with_it(model):
    decoder = model.decoder(sequences=2, context=8)
    first, second = decoder.sequence(), decoder.sequence()
    first.start([1], 3), list(second.generate([1], 2)), finish(decoder, first)
    caches = weakref.ref(decoder._runner.caches)
    del decoder, first, second
    assert caches() is None


def test_forks_share_full_pages_and_part_ways(dev, rng):
    model, ids = tiny(dev), prompt(rng, 70)
    decoder = model.decoder(sequences=2, context=80)
    parent = decoder.sequence()
    logits = parent.feed(ids)
    child = parent.fork()
    assert child._request.pages == parent._request.pages
    np.testing.assert_array_equal(child.feed([]), logits)
    parent.feed([5, 6])
    parent.close()
    decoder.sequence().feed([9])  # over the parent's slot, and its own page
    assert_goes_on_as_new(model, child)


def test_a_token_is_one_replay_and_one_wait(gpu, rng):
    sequence = fresh(tiny(gpu))
    tokens = sequence.generate(prompt(rng, 2), 9, WARM, stop=[])
    next(tokens), next(tokens)
    before = gpu.counters
    assert len(list(itertools.islice(tokens, 5))) == 5
    assert (gpu.counters.replays - before.replays, gpu.counters.waits - before.waits) == (5, 5)
    assert len(sequence._engine._flights) == 1  # the next round is on its way
    list(tokens)
    before = gpu.counters
    sequence.feed(prompt(rng, 16))
    assert (gpu.counters.replays - before.replays, gpu.counters.waits - before.waits) == (1, 1)


def decode_many():
    dev = metalrt.device()
    decoder = tiny(dev).decoder(context=512)

    def decode(count):
        for _ in range(count // 500):
            sequence = decoder.sequence()
            assert sum(1 for _ in sequence.generate([1, 2], 500, WARM, stop=[])) == 500
            sequence.close()
        gc.collect()
        dev.synchronize()
        return dev.counters.live_bytes, psutil.Process().memory_info().rss

    live, resident = decode(2000)
    later, grown = decode(100_000)
    assert later == live and grown - resident < 2 << 20, (later - live, grown - resident)


def _decode_in_a_new_process(dev):
    """In this one, the heap that other tests have freed turns resident as malloc reuses it."""
    run_code(f"from {__name__} import decode_many; decode_many()", environment(dev))


def test_100_000_tokens_leave_memory_flat_on_the_cpu():
    _decode_in_a_new_process(metalrt.device("cpu"))


def test_100_000_tokens_leave_memory_flat(cuda):
    _decode_in_a_new_process(cuda)


def test_memory_does_not_grow_with_the_prompt(model, rng):
    def peak(length):
        sequence, ids = fresh(model, 4000), prompt(rng, length)
        tracemalloc.start()
        sequence.feed(ids)
        traced = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return traced, model._network.device.counters.live_bytes

    gc.collect()
    (short, live), _ = peak(400), gc.collect()
    long, later = peak(4000)
    assert later <= live + (1 << 20) and long - short < 100 * 3600


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda s: s.feed([1, VOCABULARY]), ValueError, r"feed: ids must be in 0..319, got 320"),
        (lambda s: s.generate([-1]), ValueError, "generate: ids must be in"),
        (lambda s: s.feed("text"), TypeError, "ids must be a list of ints, got 'text'"),
        (lambda s: s.feed([1.0]), TypeError, "ids must be a list of ints"),
        (lambda s: s.feed([1] * 7), ValueError, "7 tokens after 2 overflow the context of 8"),
        (lambda s: s.start([1], -1), ValueError, "start: max_tokens must be in 0.."),
        (lambda s: s.start([1], stop=[999]), ValueError, "stop must be in"),
        (lambda s: s.start([1], sampling={}), TypeError, "sampling must be a models.Sampling"),
        (lambda s: s.fork(), ValueError, "all 1 of the decoder's sequences are open"),
    ],
)
def test_a_mistake_leaves_the_sequence_unchanged(model, call, error, words):
    sequence = fresh(model, context=8)
    sequence.feed(np.array([3, 4]))
    with pytest.raises(error, match=words):
        call(sequence)
    assert sequence.tokens == [3, 4]
    assert_goes_on_as_new(model, sequence)


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": -1},
        {"temperature": None},
        {"top_p": 1.5},
        {"top_k": 2.0},
        {"min_p": np.nan},
        {"seed": "1"},
    ],
)
def test_bad_settings_are_named(setting):
    with pytest.raises((TypeError, ValueError), match=f"Sampling: {next(iter(setting))} must"):
        models.Sampling(**setting)


def test_caches_that_cannot_fit_are_refused_at_once():
    with pytest.raises(metalrt.AllocationError):
        tiny(metalrt.device("cpu"), "llama").decoder(sequences=1 << 14, context=1 << 20)


def test_an_empty_or_closed_sequence_says_so(model):
    decoder = model.decoder(context=8)
    sequence = decoder.sequence()
    with pytest.raises(ValueError, match="ids must hold a token"):
        sequence.generate([])
    sequence.close(), sequence.close()
    with pytest.raises(ValueError, match="feed: the sequence is closed"):
        sequence.feed([1])
    assert_nothing_leaked(decoder)


def test_logits_that_are_not_finite_are_an_error(model):
    sequence = fresh(model)
    sequence.feed([1])
    sequence._decoder._runner.caches.hidden.copy_from(np.nan)
    with pytest.raises(metalrt.MetalRTError, match="logits are not finite after 1 tokens"):
        list(sequence.generate([]))
    assert sequence.finish_reason == "error"


@pytest.mark.parametrize("call", ["feed", "score"])
def test_logits_that_are_not_finite_are_not_returned(model, monkeypatch, call):
    sequence, embed = fresh(model), model._network.embed
    with monkeypatch.context() as patch, pytest.raises(metalrt.MetalRTError, match="not finite"):
        patch.setattr(
            model._network, "embed", lambda ids: ops.multiply(embed(ids), np.float32([np.nan]))
        )
        getattr(sequence, call)([1] * 20)
    assert sequence.tokens == []


@pytest.mark.standin
def test_sequences_that_a_failure_touched_keep_raising(rng):
    model = tiny(metalrt.device("metal"))
    decoder = model.decoder(sequences=2, context=16)
    spared, lost = decoder.sequence(), decoder.sequence()
    spared.feed([1, 2])
    tokens = lost.generate([1, 2], 10, stop=[])
    next(tokens)
    with standin.playing(fail_command_buffers=True), pytest.raises(metalrt.ExecutionError):
        list(tokens)
    for call in (lambda: lost.feed([1]), lambda: lost.generate([1]), lost.fork):
        with pytest.raises(metalrt.ExecutionError, match="lost in a failure"):
            call()
    assert_goes_on_as_new(model, spared)
    lost.close(), spared.close()
    assert_nothing_leaked(decoder)


@pytest.mark.standin
def test_a_failure_in_a_fork_or_a_chunk_is_not_left_for_another_to_find(monkeypatch):
    small_chunks(monkeypatch, metalrt.device("metal"), 2)
    decoder = tiny(metalrt.device("metal")).decoder(sequences=2, context=16)
    first = decoder.sequence()
    first.feed([1, 2])
    with standin.playing(fail_command_buffers=True), pytest.raises(metalrt.ExecutionError):
        first.fork()
    (second := decoder.sequence()).start([1, 2, 3, 4, 5, 6])
    with standin.playing(fail_command_buffers=True), pytest.raises(metalrt.ExecutionError) as info:
        decoder.step()
    assert info.value.sequence is second
    assert_goes_on_as_new(tiny(metalrt.device("metal")), first)


def test_text_goes_through_the_template_and_leaves_out_the_stop_token():
    model = models.load(checkpoints.tiny("llama", tokenizer=True))
    messages, settings = [{"role": "user", "content": "Hi"}], models.Sampling(9, seed=0)
    tokens = list(fresh(model, 512).generate(model.tokenizer.chat(messages), None, settings))
    assert tokens[-1] in (0, 2)  # the config's, and the tokenizer's
    for given in ("Hi", messages):
        text = "".join(model.generate(given, sampling=settings))
        assert text == model.tokenizer.decode(tokens[:-1])
    with pytest.raises(TypeError, match=r"pass temperature as sampling=models\.Sampling"):
        model.generate("Hi", temperature=0.7)
    with pytest.raises(ValueError, match="has no tokenizer"):
        tiny(metalrt.device("cpu")).generate("Hi")


def test_a_first_answer_compiles_its_kernels_in_a_few_batches(gpu, rng):
    dev, batches = metalrt.Device(gpu.kind), []
    sequence = fresh(tiny(dev))
    compile_batch = dev._registry._compile
    dev._registry._compile = lambda kernels: (batches.append(len(kernels)), compile_batch(kernels))
    list(sequence.generate(prompt(rng, 20), 2, WARM, stop=[]))
    # The prompt's pass, the first draw and a round. A few copies and the head come between them.
    assert len(batches) <= 7 and max(batches) >= 5


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_run_that_is_dropped_during_a_capture_leaves_no_trace(dev, rng):
    sequence = fresh(tiny(dev))
    tokens = sequence.generate(prompt(rng, 5), 20, stop=[])
    next(tokens), next(tokens)  # so a GPU is a round ahead
    with dev.capture() as graph:
        tokens.close(), sequence.close()
        del tokens, sequence
    assert "0 dispatches" in repr(graph)


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe"])
def test_the_last_block_skips_the_tokens_whose_logits_nobody_reads(dev, rng, monkeypatch, name):
    """Their keys must still be there for the next token."""
    monkeypatch.setattr(transformer, "_SKIPPED", 1)
    model, ids = tiny(dev, name), prompt(rng, 91)
    expected, sequence = fresh(model).feed(ids, all_logits=True), fresh(model)
    assert_close(sequence.feed(ids[:-1]), expected[-2], 1e-4)
    assert_close(sequence.feed(ids[-1:]), expected[-1], 1e-4)
