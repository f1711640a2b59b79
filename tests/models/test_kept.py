"""The decoder of `Model.generate` grows with its prefix cache, its open answers and its draft."""

import concurrent.futures
import functools
import gc
import itertools
import weakref

import pytest

import metalrt
from metalrt import models
from metalrt.models import _kept
from metalrt.models._decoding.decoder import Decoder
from tests.models import checkpoints
from tests.models.decoding import KINDS, VOCABULARY, assert_nothing_leaked, small_chunks
from tests.models.drafts import write_draft
from tests.models.scheduling.support import interrupt_at
from tests.models.test_schedules import by_turns

CPU = metalrt.device("cpu")
ENDLESS = models.Sampling(logit_bias={0: -1e9, 2: -1e9})  # the stop tokens
PENALISED = models.Sampling(frequency_penalty=2, logit_bias=ENDLESS.logit_bias)


@pytest.fixture
def load(monkeypatch):
    def load(name="qwen3_5", dev=CPU, room=256):
        monkeypatch.setattr(_kept, "_ROOM", room)
        small_chunks(monkeypatch, dev, 64)
        model = models.load(checkpoints.tiny(name, tokenizer=True), device=dev)
        model.context, model.sampling = 1 << 16, ENDLESS
        return model

    return load


def message(rng, length, role="user"):
    return {"role": role, "content": "".join(map(str, rng.integers(10, size=length)))}


def alone(model, messages, count):
    sequence = model.decoder(context=4096).sequence()
    stream, ids = model.tokenizer.stream(), model.tokenizer.chat(messages)
    return "".join(map(stream.push, sequence.generate(ids, count, ENDLESS))) + stream.finish()


def chat(model, rng, turns, length, **options):
    """Yields how many old tokens each turn computed again."""
    messages, shared = [], 0
    for _ in range(turns):
        messages.append(message(rng, length))
        answer = model.generate(messages, 3, **options)
        assert "".join(answer) == alone(model, messages, 3)
        yield shared - answer.cached_tokens
        shared = answer.prompt_tokens
        messages.append(message(rng, 5, "assistant"))


@pytest.mark.parametrize("name", KINDS)
def test_an_open_answer_and_the_cache_move_to_more_slots_and_context(dev, rng, load, name):
    model, judge, first = load(name, dev), load(name), [message(rng, 75)]
    held = model.generate(first, 8, PENALISED, constraint=by_turns)
    begun = next(held)
    old = weakref.ref(model._kept._decoder._runner)
    gc.disable()
    try:
        model.generate("Hi", 1000).close()
        assert old() is None
    finally:
        gc.enable()
    again = model.generate(first, 2)
    assert "".join(again) == alone(judge, first, 2) and again.cached_tokens >= 64
    whole = judge.generate(first, 8, PENALISED, constraint=by_turns)
    assert begun + "".join(held) == "".join(whole)


@pytest.mark.parametrize("name", [*KINDS, "gemma4_e2b"])
def test_a_chat_outgrows_its_context_again_and_again(rng, load, name):
    model = load(name)
    assert max(chat(model, rng, 6, 200)) <= 32 and model._kept._decoder.context > 1200


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("threads", [1, 4])
def test_eight_chats_in_turn(rng, load, name, threads):
    model = load(name, room=512)
    chats = [chat(model, each, 3, 100) for each in rng.spawn(8)]
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        assert max(max(pool.map(next, chats)) for _ in range(3)) <= 32


def test_short_questions_with_long_answers_grow_the_cache_and_edits_do_not(rng, load):
    model, history = load(room=512), [message(rng, 200)]
    for _ in range(8):
        list(model.generate([*history, message(rng, 35)], 1))
    assert model._kept._decoder._runner.shapes.snapshots == 6
    for _ in range(8):
        list(model.generate([message(rng, 9)], 100))
    assert model._kept._decoder._runner.shapes.snapshots > 8


def test_a_draft_is_loaded_once(rng, load, monkeypatch, tmp_path):
    write_draft(tmp_path, VOCABULARY, 64, 3)
    model, opened, open_drafter = load(), [], _kept.open_drafter
    monkeypatch.setattr(_kept, "open_drafter", lambda *x: opened.append(x) or open_drafter(*x))
    held = model.generate("Hi", 9, draft=tmp_path)
    begun = next(held)
    assert max(chat(model, rng, 3, 200, draft=tmp_path)) <= 32 and len(opened) == 1
    assert begun + "".join(held) == alone(model, [{"role": "user", "content": "Hi"}], 9)


def test_the_cache_grows_only_within_its_bounds(rng, load, monkeypatch):
    def memory_after_many_prompts():
        model = load(room=128)
        for _ in range(30):
            list(model.generate([message(rng, 100)], 1))
        return model._kept._decoder.memory, model

    most, model = memory_after_many_prompts()
    assert most <= model._decoder_bytes(8, 256)[1]
    monkeypatch.setattr(metalrt.Device, "_free_bytes", lambda self: most)
    assert memory_after_many_prompts()[0] <= most // 3


def test_where_memory_is_short_spare_room_goes_first_and_then_the_cache(rng, load, monkeypatch):
    model, messages = load("llama"), [message(rng, 100)]
    page = model._decoder_bytes(1, 64)[0]

    def free(self):
        return 13 * page - (model._kept._decoder.memory if model._kept._decoder else 0)

    monkeypatch.setattr(metalrt.Device, "_free_bytes", free)
    for count, cached in (1, False), (300, True), (600, False):
        next(answer := model.generate(messages, count))
        assert bool(answer.cached_tokens) == cached
        answer.close()
    with pytest.raises(metalrt.AllocationError):
        model.generate(messages, 800)


def test_a_cache_too_large_to_copy_outlives_a_second_answer(rng, load, monkeypatch):
    model, messages = load("llama"), [message(rng, 900)]
    next(held := model.generate(messages, 9))
    monkeypatch.setattr(metalrt.Device, "_free_bytes", lambda _: model._kept._decoder.memory // 2)
    assert list(model.generate("Hi", 4)) and list(held)
    assert next(again := model.generate(messages, 9)) and again.cached_tokens > 900


def test_ctrl_c_during_a_move(rng, load):
    base, messages, move = load(), [message(rng, 75)], Decoder._move
    expected, places = alone(base, messages, 4), []

    def interrupted(decoder, line, *arguments):
        with interrupt_at(line) as place:
            move(decoder, *arguments)
        places.extend(place)
        if place:
            raise KeyboardInterrupt

    for line in itertools.count(0, 11):
        model = models.Model(base._network, base.tokenizer, _sampling=ENDLESS)
        begun = next(held := model.generate(messages, 4))
        model._kept._decoder._move = functools.partial(interrupted, model._kept._decoder, line)
        try:
            model.generate("Hi", 1000, context=2000)
            break
        except KeyboardInterrupt:
            del model._kept._decoder._move
        assert "".join(model.generate(messages, 4)) == begun + "".join(held) == expected
        assert_nothing_leaked(model._kept._decoder)
    assert len(places) > 10
