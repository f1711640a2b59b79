"""Many sequences: whatever its neighbours do, each gets the tokens that it gets alone."""

import dataclasses

import numpy as np
import pytest

import metalrt
from metalrt import models, ops
from metalrt.models._drafters import lookup, open_drafter
from tests.metal import standin
from tests.models import checkpoints
from tests.models.decoding import (
    KINDS,
    VOCABULARY,
    assert_nothing_leaked,
    finish,
    fresh,
    prompt,
    small_chunks,
    tiny,
)

CPU = metalrt.device("cpu")
CONTEXT = 200
_ACTIONS = {"open": 12, "fork": 8, "start": 26, "abandon": 6, "truncate": 5, "close": 8, "step": 35}


@dataclasses.dataclass
class Call:
    """One `start` or `generate`, and the tokens that the caller has had from it."""

    before: list
    options: dict
    got: list
    whole: bool = True  # nothing cut it short


def by_turns(generated):
    """A constraint: even and odd tokens take turns."""
    return np.arange(VOCABULARY) % 2 == len(generated) % 2


def random_options(rng, greedy):
    settings = models.Sampling(
        temperature=0 if greedy else float(rng.choice([0, 0.8, 1.5])),
        top_k=int(rng.choice([0, 5])),
        top_p=float(rng.choice([1, 0.8])),
        presence_penalty=rng.choice([None, 1.5]),
        logit_bias=rng.choice([None, None, {7: 2.0, 8: -np.inf}]),
        seed=int(rng.integers(2**62)),
    )
    return {
        "max_tokens": int(rng.integers(1, 9)),
        "sampling": settings,
        "stop": prompt(rng, rng.integers(40)),
        "logprobs": rng.choice([None, None, 2]),
        "constraint": rng.choice([None, None, None, by_turns]),
    }


def run_schedule(decoder, count, rng, turns, longest, greedy):
    """Returns every call that it made. New tokens mostly continue an earlier sequence's."""
    calls, current, sequences, texts = [], {}, [], [prompt(rng, CONTEXT)]

    def cut(sequence):
        if call := current.pop(sequence, None):
            call.whole = False
            assert sequence.tokens == call.before + call.got

    def step():
        for sequence, tokens in decoder.step().items():
            current[sequence].got += tokens
        for sequence in [sequence for sequence in current if sequence.done]:
            del current[sequence]

    for _ in range(turns):
        action = rng.choice(list(_ACTIONS), p=np.divide(list(_ACTIONS.values()), 100))
        sequence = sequences[rng.integers(len(sequences))] if sequences else None
        if action == "step":
            step()
        elif action in ("open", "fork") or sequence is None:
            if len(sequences) < count:
                forks = action == "fork" and sequence
                sequences.append(sequence.fork() if forks else decoder.sequence())
        elif action == "close" or len(sequence.tokens) + 10 > CONTEXT:
            texts.append(sequence.tokens)
            cut(sequence), sequence.close(), sequences.remove(sequence)
        elif action == "truncate":
            cut(sequence), sequence.truncate(int(rng.integers(len(sequence.tokens) + 1)))
        else:
            cut(sequence)
            before, options = sequence.tokens, random_options(rng, greedy)
            ids = texts[rng.integers(len(texts))][len(before) :][: rng.integers(longest)]
            ids = (ids + prompt(rng, rng.integers(not before, 4)))[: CONTEXT - 9 - len(before)]
            calls.append(Call(before + ids, options, [], whole=action == "start"))
            if action == "start":
                sequence.start(ids, **options)
                current[sequence] = calls[-1]
            else:
                tokens = sequence.generate(ids, **options)
                calls[-1].got = [token for _, token in zip(range(2), tokens, strict=False)]
                tokens.close()
    while current:
        step()
    for sequence in sequences:
        sequence.close()
    return calls


def is_near_tie(judge, call, index, margin):
    """Whether moving each logit by at most `margin` would give the call's token at that index."""
    earlier, token, settings = call.got[:index], call.got[index], call.options["sampling"]
    logits = fresh(judge).feed(call.before + earlier)
    logits[list(set(earlier))] -= settings.presence_penalty or 0
    for biased, bias in (settings.logit_bias or {}).items():
        logits[biased] += bias
    if call.options["constraint"]:
        logits[~by_turns(earlier)] = -np.inf
    ids = np.arange(VOCABULARY)
    signs = [
        ids == token,
        ids < token,
        ids >= token,
        *(np.random.default_rng(0).random((99, VOCABULARY)) < 0.5),
    ]
    moved = (logits + margin * (2.0 * np.array(signs) - 1)).astype(np.float32)
    uniform = ops.uniforms(settings.seed, len(call.before) + index - 1, 1).item()
    filters = {name: getattr(settings, name) for name in ("temperature", "top_k", "top_p")}
    return token in ops.sample(moved, uniforms=uniform, **filters)


def check_schedule(judge, decoder, count, seed, turns, longest, margin, greedy=False):
    calls = run_schedule(decoder, count, np.random.default_rng(seed), turns, longest, greedy)
    assert_nothing_leaked(decoder)
    assert sum(len(call.got) for call in calls) > turns // 8
    for call in calls:
        alone = list(fresh(judge, CONTEXT).generate(call.before, **call.options))
        parted = [i for i, (a, b) in enumerate(zip(call.got, alone, strict=False)) if a != b]
        if parted:
            assert is_near_tie(judge, call, parted[0], margin), (call, alone)
        else:
            assert len(call.got) == len(alone) if call.whole else len(call.got) <= len(alone)


def scarce_decoder(model, monkeypatch, count, draft):
    """Its memory is a third of the demand, beyond what one sequence needs."""
    small_chunks(monkeypatch, model._network.device, 64)
    # Random weights seldom repeat themselves, so lookup guesses what the test's bias favours.
    monkeypatch.setattr(lookup.Lookup, "draft", lambda self: [7] * (len(self._tokens) % 4))
    least, default = model._decoder_bytes(count, CONTEXT, open_drafter(draft, model._network))
    return model.decoder(count, CONTEXT, draft, memory=max(least, default // 3))


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("mode", ["plain", "ahead", "lookup"])
def test_random_schedules_on_the_cpu(monkeypatch, name, mode):
    """The CPU, made to queue rounds as a GPU does, can afford more turns than the simulator."""
    model, draft = tiny(CPU, name), "lookup" if mode == "lookup" else None
    for seed, count in enumerate((3, 9)):
        decoder = scarce_decoder(model, monkeypatch, count, draft)
        decoder._runner._ahead = mode == "ahead"
        check_schedule(model, decoder, count, seed, 300, 150, 1e-4, greedy=bool(draft))


@pytest.mark.parametrize("name", ["qwen4_exp", "qwen3_5_moe"])
@pytest.mark.parametrize("draft", [None, "lookup"])
def test_random_schedules_with_experts_and_an_indexer(monkeypatch, name, draft):
    """Rounding can swap two experts whose scores tie, which no margin bounds, but very seldom."""
    decoder = scarce_decoder(model := tiny(CPU, name), monkeypatch, 4, draft)
    check_schedule(model, decoder, 4, 0, 300, 150, 1e-4, greedy=bool(draft))


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("draft", [None, "lookup"])
def test_random_schedules_on_a_gpu(gpu, monkeypatch, name, draft):
    simulated = gpu.kind == "metal" and standin.IN_USE
    turns, longest, count = (24, 100, 3) if simulated else (500, 150, 12)
    model = tiny(gpu, name)
    decoder = scarce_decoder(model, monkeypatch, count, draft)
    check_schedule(tiny(CPU, name), decoder, count, 3, turns, longest, 1e-4, bool(draft))


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("draft", [None, "lookup"])
def test_random_schedules_with_quantised_weights(cuda, monkeypatch, name, draft):
    """These reach the kernels that real models use, where matrix units round to 16 bits.

    Experts are left out: rounding can swap two of them, and no margin of the logits bounds that.
    """
    model = tiny(cuda, name, "Q8_0")
    decoder = scarce_decoder(model, monkeypatch, 12, draft)
    check_schedule(model, decoder, 12, 4, 400, 150, 0.05, greedy=bool(draft))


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


def test_a_long_prompt_stalls_neither_a_round_nor_a_short_prompt(rng):
    decoder = tiny(CPU).decoder(sequences=3, context=1000)
    running, long, short = (decoder.sequence() for _ in range(3))
    running.start([1], 50, stop=[])
    assert list(decoder.step()) == [running]
    long.start(prompt(rng, 700), 1), short.start(prompt(rng, 30), 1)
    steps = [set(decoder.step()) - {running} for _ in range(4)]
    assert steps == [{short}, set(), {long}, set()] and len(running.tokens) == 6


def test_a_step_is_bounded_even_when_nothing_else_runs(rng):
    decoder = tiny(CPU).decoder(context=1000)
    (sequence := decoder.sequence()).start(prompt(rng, 700), 1)
    assert [bool(decoder.step()) for _ in range(3)] == [False, False, True] and sequence.done


def test_waiting_prompts_share_one_pass(dev, rng, monkeypatch):
    model, prompts = tiny(dev), [prompt(rng, length) for length in (3, 20, 1, 9)]
    alone = [next(fresh(tiny(CPU)).generate(ids)) for ids in prompts]
    decoder, forward, shapes = model.decoder(4, 32), model._network.forward, []
    monkeypatch.setattr(
        model._network, "forward", lambda x, ctx: shapes.append(x.shape) or forward(x, ctx)
    )
    sequences = [decoder.sequence() for _ in prompts]
    for sequence, ids in zip(sequences, prompts, strict=True):
        sequence.start(ids, 1)
    assert decoder.step() == {s: [token] for s, token in zip(sequences, alone, strict=True)}
    assert set(shapes) == {(1, 33 if dev.kind == "cpu" else 40)}


@pytest.mark.parametrize("name", KINDS)
def test_a_pool_of_a_third_of_the_demand_changes_no_bit_on_the_cpu(rng, monkeypatch, name):
    model, prompts = tiny(CPU, name, "Q8_0"), [prompt(rng, 30 + 9 * i) for i in range(6)]
    results, preempted = [], []
    for decoder in (scarce_decoder(model, monkeypatch, 6, None), model.decoder(6, CONTEXT)):
        scheduler = decoder._engine.scheduler
        preempt = scheduler.preempt
        scheduler.preempt = lambda preempt=preempt: preempted.append(preempt())
        sequences = [decoder.sequence() for _ in prompts]
        for sequence, ids in zip(sequences, prompts, strict=True):
            sequence.start(ids, 120, stop=[], logprobs=1)
        finish(decoder, *sequences)
        results.append([sequence.logprobs for sequence in sequences])
    assert results[0] == results[1]
    assert preempted or name == "mistral"  # whose rings need no pages


def test_a_run_whose_tokens_are_not_read_waits(rng):
    model, ids = tiny(CPU), prompt(rng, 5)
    decoder = model.decoder(2, 256)
    idle = decoder.sequence()
    held = idle.generate(ids, 100, stop=[])
    assert len(list(decoder.sequence().generate([1], 200, stop=[]))) == 200
    assert idle.tokens == ids and idle._progress < 50
    assert list(held) == list(fresh(model).generate(ids, 100, stop=[]))
