"""Many sequences: whatever its neighbours do, each gets the tokens that it gets alone."""

import dataclasses

import numpy as np
import pytest

import metalrt
from metalrt import models
from metalrt.models._decoding import passes
from tests.metal import standin
from tests.models import checkpoints
from tests.models.decoding import assert_nothing_leaked, finish, fresh, prompt, tiny

CONTEXT = 150
_CHANCES = [0.12, 0.1, 0.3, 0.06, 0.07, 0.35]


@dataclasses.dataclass
class Call:
    """One `start` or `generate`, and the tokens that the caller has had from it."""

    before: list
    arguments: tuple
    got: list
    whole: bool = True  # nothing cut it short


def random_call(rng, sequence, longest):
    settings = models.Sampling(
        temperature=float(rng.choice([0, 0.8, 1.5])),
        top_k=int(rng.choice([0, 5])),
        top_p=float(rng.choice([1, 0.8])),
        presence_penalty=rng.choice([None, 1.5]),
        seed=int(rng.integers(2**62)),
    )
    ids = prompt(rng, rng.integers(0 if sequence.tokens else 1, longest))
    return ids, int(rng.integers(1, 9)), settings, prompt(rng, rng.integers(40))


def run_schedule(decoder, rng, turns, longest):
    """Returns every call that it made."""
    calls, current, sequences = [], {}, []

    def cut(sequence):
        if call := current.pop(sequence, None):
            call.whole = False

    def step():
        for sequence, tokens in decoder.step().items():
            current[sequence].got += tokens
        for sequence in [sequence for sequence in current if sequence.done]:
            del current[sequence]

    for _ in range(turns):
        action = rng.choice(["open", "fork", "start", "abandon", "close", "step"], p=_CHANCES)
        sequence = sequences[rng.integers(len(sequences))] if sequences else None
        if action == "step":
            step()
        elif action in ("open", "fork") or sequence is None:
            if decoder._scheduler.slots.free:
                forks = action == "fork" and sequence
                sequences.append(sequence.fork() if forks else decoder.sequence())
        elif action == "close" or len(sequence.tokens) + longest + 10 > CONTEXT:
            cut(sequence), sequence.close(), sequences.remove(sequence)
        else:
            cut(sequence)
            ids, *rest = arguments = random_call(rng, sequence, longest)
            tokens = (sequence.start if action == "start" else sequence.generate)(*arguments)
            calls.append(Call(sequence.tokens, tuple(rest), [], whole=action == "start"))
            assert calls[-1].before[len(calls[-1].before) - len(ids) :] == ids
            if action == "start":
                current[sequence] = calls[-1]
            else:
                calls[-1].got = [token for _, token in zip(range(2), tokens, strict=False)]
                tokens.close()
    while current:
        step()
    for sequence in sequences:
        sequence.close()
    return calls


def check_schedule(dev, seed, turns, longest, **options):
    rng, model = np.random.default_rng(seed), tiny(dev)
    decoder = model.decoder(context=CONTEXT, **options)
    calls = run_schedule(decoder, rng, turns, longest)
    assert_nothing_leaked(decoder)
    judge, wrong = tiny(metalrt.device("cpu")).decoder(context=CONTEXT), 0
    for call in calls:
        sequence = judge.sequence()
        alone = list(sequence.generate(call.before, *call.arguments))
        sequence.close()
        wrong += call.got != (alone if call.whole else alone[: len(call.got)])
    assert sum(len(call.got) for call in calls) > turns // 4
    return wrong, len(calls)


@pytest.mark.parametrize("seed", range(6))
def test_random_schedules_on_the_cpu(monkeypatch, seed):
    monkeypatch.setitem(passes._CHUNKS, "cpu", 24)
    sequences = (3, 7, 20)[seed % 3]
    assert check_schedule(metalrt.device("cpu"), seed, 300, 60, sequences=sequences)[0] == 0


@pytest.mark.parametrize("seed", range(6))
def test_random_schedules_with_rounds_queued_ahead(monkeypatch, seed):
    """The CPU, made to work as a GPU does, can afford many more turns than the simulator."""
    model = tiny(metalrt.device("cpu"))
    make = model.decoder

    def eager(**options):
        decoder = make(**options)
        decoder._scheduler._runs_ahead = "sequences" in options
        return decoder

    monkeypatch.setattr(model, "decoder", eager)
    assert check_schedule(metalrt.device("cpu"), 10 + seed, 300, 40, sequences=5)[0] == 0


def test_random_schedules_on_a_gpu(gpu, monkeypatch):
    """Rounding may decide a near tie the other way."""
    real = gpu.kind == "cuda" or not standin.IN_USE
    monkeypatch.setitem(passes._CHUNKS, gpu.kind, 24)
    turns, longest, sequences = (600, 60, 20) if real else (40, 5, 3)
    wrong, calls = check_schedule(gpu, 0, turns, longest, sequences=sequences)
    assert wrong <= calls // 50


def test_neighbours_change_no_bit_on_the_cpu(rng):
    model = models.load(checkpoints.tiny("qwen3_5_moe"), quantize="Q8_0")
    prompts = [prompt(rng, 3 + i) for i in range(19)]
    decoder = model.decoder(sequences=19, context=64)
    sequences = [decoder.sequence() for _ in prompts]
    for sequence, ids in zip(sequences, prompts, strict=True):
        sequence.start(ids, 6, stop=[])
    for ids, sequence, tokens in zip(prompts, sequences, finish(decoder, *sequences), strict=True):
        alone = fresh(model)
        assert list(alone.generate(ids, 6, stop=[])) == tokens
        np.testing.assert_array_equal(sequence.feed([1]), alone.feed([1]))


def test_loops_and_steps_each_keep_their_own_tokens(dev, rng):
    model, ids = tiny(dev), prompt(rng, 3)
    alone = list(fresh(model).generate(ids, 6, stop=[]))
    decoder = model.decoder(sequences=3, context=16)
    started, *others = (decoder.sequence() for _ in range(3))
    loops = [sequence.generate(ids, 6, stop=[]) for sequence in others]
    started.start(ids, 6, stop=[])
    assert [next(loop) for loop in loops] == alone[:1] * 2
    assert finish(decoder, started) == [alone]
    assert list(zip(*loops, strict=True)) == [(token, token) for token in alone[1:]]


def test_a_long_prompt_does_not_stall_the_others(rng):
    decoder = tiny(metalrt.device("cpu")).decoder(sequences=2, context=1000)
    short, long = decoder.sequence(), decoder.sequence()
    short.start([1], 50, stop=[])
    assert list(decoder.step()) == [short]
    long.start(prompt(rng, 700), 1)
    steps = [{s: len(tokens) for s, tokens in decoder.step().items()} for _ in range(4)]
    assert steps == [{short: 1}, {short: 1}, {short: 1, long: 1}, {short: 1}]
