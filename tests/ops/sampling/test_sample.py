import re
from functools import partial

import numpy as np
import pytest

import metalrt
from metalrt import ops, reference
from metalrt._cases import map_arrays
from tests.ops.sampling.support import (
    BELOW_ONE,
    FILTERS,
    ROUNDING,
    assert_distributed,
    floats,
    ints,
    random_shaping,
)
from tests.support.arrays import FLOATS, cast, get, normal
from tests.support.layouts import relaid


def check(put, logits, **options):
    """Runs `sample` and returns its tokens: any that a uniform within rounding would draw."""
    out = put(np.full(len(logits), -7, np.int32))
    assert ops.sample(put(logits), **put(options), out=out) is out
    tokens, expected = get(out), reference.sample(logits, **options)
    if not np.array_equal(tokens, expected):
        low, high = (
            reference.sample(logits, **options | {"uniforms": floats(options["uniforms"]) + shift})
            for shift in (-ROUNDING, ROUNDING)
        )
        np.testing.assert_array_equal(tokens, np.clip(tokens, low, high))
    return tokens.tolist()


def survivors(put, row, **options):
    """The tokens that evenly spread uniforms draw."""
    logits = np.broadcast_to(floats(row), (12, len(row)))
    uniforms = np.linspace(0, BELOW_ONE, 12, dtype=np.float32)
    return sorted(set(check(put, logits, **{"temperature": 1, "uniforms": uniforms} | options)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_greedy_takes_the_first_best_or_gives_minus_one(put, dtype):
    logits = np.full((6, 3000), -1.0)
    logits[0, [2999, 1100, 1029, 1030]] = 2
    logits[1, [70, 90, 2000]] = -0.0, 0.0, 0.0
    logits[2, :2998] = np.nan
    logits[3], logits[4], logits[5, 9] = -np.inf, np.nan, np.inf
    assert check(put, cast(logits, dtype)) == [1029, 70, 2998, -1, -1, -1]


def test_top_k_breaks_ties_to_the_lower_token(put):
    row = np.full(3000, -9.0)
    row[[5, 1500, 1501, 2900, 2999]] = 0, 1, -0.0, 0, 0
    assert survivors(put, row, top_k=3) == [5, 1500, 1501]
    assert survivors(put, row, top_k=1) == [1500]


@pytest.mark.parametrize(("top_p", "kept"), [(0, 1), (0.25, 1), (0.5, 2), (0.51, 3), (0.99, 4)])
def test_top_p_keeps_the_fewest_whose_mass_reaches_it(put, top_p, kept):
    row, tokens = np.full(2100, -np.inf), [3, 1024, 1025, 2099]
    row[tokens] = -2.5
    assert survivors(put, row, top_p=top_p) == tokens[:kept]


def test_the_filters_follow_the_temperature_and_one_another(put):
    row = np.log([0.1, 0.4, 0.3, 0.2])
    assert survivors(put, row, top_p=0.75) == [1, 2, 3]
    assert survivors(put, row, top_p=0.75, top_k=3) == [1, 2]
    assert survivors(put, row, top_p=0.75, temperature=0.5) == [1, 2]
    assert survivors(put, row, top_p=0.75, min_p=0.4) == [1, 2, 3]
    assert survivors(put, row, min_p=0.4, temperature=0.5) == [1, 2]
    assert survivors(put, row, min_p=1) == [1]


def test_repetition_scales_towards_the_unlikely_and_presence_then_subtracts(put):
    logits = floats([[4, 0.9], [4, 1.1], [-1, -2.9], [-1, -3.1], [4, 3.9]])
    counts = ints([[3, 0], [1, 0], [1, -1], [1, 0], [0, 0]])
    options = {"counts": counts, "repetition_penalty": 2, "presence_penalty": 1}
    assert check(put, logits, **options) == [0, 1, 1, 0, 0]


@pytest.mark.parametrize(
    "options",
    [{"top_k": 20, "top_p": 0.9}, {"top_k": 30_000}, {"top_p": 0.6}, {"min_p": 0.01}],
    ids=str,
)
def test_the_cut_is_exact_over_a_whole_flat_vocabulary(put, rng, options):
    """The last survivor and the first token cut are put at the row's ends, where they get drawn."""
    row = normal(rng, 248_320)
    settings = options | {"temperature": 1.0}
    ranked = np.sort(row)[::-1]
    weights = np.exp(ranked.astype(np.float64) - ranked[0])[: options.get("top_k")]
    if "top_p" in options:
        # Half a token short of a whole number of them, so that rounding decides nothing.
        running = weights.cumsum() / weights.sum()
        kept = np.searchsorted(running, options["top_p"]) + 1
        settings["top_p"] = running[kept - 2 : kept].mean()
    else:
        kept = (weights >= options.get("min_p", 0)).sum()
    row = rng.permutation(np.delete(ranked, [kept - 1, kept]))
    logits = floats([[ranked[kept], ranked[kept - 1], *row]])
    assert get(ops.sample(put(logits), **settings, uniforms=[0])).tolist() == [1]


def test_more_segments_than_a_threadgroup_has_threads(put, rng):
    logits = np.full((1, 540_000), -np.inf, np.float32)
    logits[0, 5::3000] = normal(rng, 180)
    logits[0, -1] = 2
    options = {"temperature": 1, "uniforms": [0.99], "top_k": 50, "top_p": 0.9}
    assert check(put, logits, **options) == [539_999]


@pytest.mark.parametrize("seed", range(12))
def test_matches_the_reference_on_odd_layouts_and_garbage(put, seed):
    rng = np.random.default_rng(seed)
    lanes, vocabulary = 6, [1, 2, 33, 1023, 1024, 1025, 2048, 4500][seed % 8]
    logits = normal(rng, (lanes, vocabulary), FLOATS[seed % 3], rng.choice([0.5, 4.0]))
    logits[rng.random(logits.shape) < rng.choice([0, 0.3])] = rng.choice([np.nan, -np.inf, 0])
    options = random_shaping(rng, lanes, vocabulary) | {
        "temperature": floats(rng.choice([0, np.nan, 0.4, 0.7, 1, 1, 2, 1e-30], lanes)),
        "uniforms": floats(rng.choice([np.nan, -1, *rng.random(12)], lanes)),
    }
    logits, options = map_arrays(partial(relaid, rng), (logits, options))
    check(put, logits, **options)


@pytest.mark.parametrize("name", FILTERS)
def test_draws_what_transformers_processors_leave(rng, name):
    import torch
    from transformers.generation import logits_process as hf

    options, lanes = FILTERS[name], 4096
    row, seen = normal(rng, 24), torch.arange(0, 24, 3)[None]
    scores = hf.RepetitionPenaltyLogitsProcessor(options.get("repetition_penalty", 1.0))(
        seen, torch.from_numpy(row)[None]
    )
    scores[0, seen] -= options.get("presence_penalty", 0)
    for warper in (
        hf.TemperatureLogitsWarper(0.8),
        hf.TopKLogitsWarper(options.get("top_k", 24)),
        hf.TopPLogitsWarper(options.get("top_p", 1.0)),
        hf.MinPLogitsWarper(options.get("min_p", 0.0)),
    ):
        scores = warper(seen, scores)
    tokens = ops.sample(
        np.broadcast_to(row, (lanes, 24)),
        temperature=0.8,
        uniforms=ops.uniforms(1, np.arange(lanes, dtype=np.int32), 1)[:, 0],
        counts=np.broadcast_to(ints(np.arange(24) % 3 == 0), (lanes, 24)),
        **options,
    )
    assert_distributed(tokens, scores[0].double().softmax(0).numpy())


def test_one_captured_plan_serves_any_settings_in_two_dispatches(dev, put, rng):
    logits = normal(rng, (3, 1500), scale=3.0)
    neutral = {"temperature": 0, "top_p": 1, "presence_penalty": 0}
    options = {name: floats([value] * 3) for name, value in neutral.items()}
    options |= {"top_k": ints([0] * 3), "counts": ints(logits > 2), "uniforms": floats([0.6] * 3)}
    arrays = put(options)
    with dev.capture() as graph:
        tokens = ops.sample(put(logits), **arrays)
    for name, values in [("top_k", [0, 0, 4]), ("temperature", [0, 1, 2]), ("presence_penalty", 5)]:
        options[name][:] = values
        arrays[name].copy_from(options[name])
        before = dev.counters.dispatches
        graph.replay()
        assert dev.counters.dispatches - before <= 2
        np.testing.assert_array_equal(get(tokens), reference.sample(logits, **options))


def test_a_lanes_token_depends_neither_on_the_threads_nor_on_its_neighbours(rng, monkeypatch):
    logits = normal(rng, (32, 40_000), scale=2.0)
    options = random_shaping(rng, 32, 40_000)
    options |= {"temperature": floats([0.9] * 32), "uniforms": rng.random(32, np.float32)}
    expected = ops.sample(logits, **options)
    for threads in (1, 3):
        monkeypatch.setenv("METALRT_NUM_THREADS", str(threads))
        dev = metalrt.Device("cpu")
        for lanes in (slice(None), slice(5, 6), slice(29, 32)):
            chosen = {name: dev.array(values[lanes]) for name, values in options.items()}
            tokens = ops.sample(dev.array(logits[lanes]), **chosen)
            np.testing.assert_array_equal(get(tokens), expected[lanes])


@pytest.mark.parametrize("shape", [(0, 9), (2, 0)], ids=str)
def test_empty_axes(put, shape):
    options = {"temperature": 1, "uniforms": 0.5, "top_p": 0.5, "presence_penalty": 1}
    tokens = check(put, np.zeros(shape, np.float32), counts=np.zeros(shape, np.int32), **options)
    assert tokens == [-1] * shape[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 0.7}, "temperature must be 0 unless uniforms are given, got 0.7"),
        ({"temperature": floats([0, 1])}, "uniforms must be given"),
        ({"temperature": 1, "uniforms": [[0.5]] * 2}, "uniforms must be a number or have shape"),
        ({"temperature": 1, "uniforms": [0.5, 1]}, "uniforms must be in [0, 1), got 1"),
        ({"top_k": -1}, "top_k must not be negative, got -1"),
        ({"top_p": 1.5}, "top_p must be in [0, 1], got 1.5"),
        ({"min_p": [0, np.nan]}, "min_p must be in [0, 1], got nan"),
        ({"min_p": [0] * 3}, "min_p must be a number or have shape [2], got [3]"),
        ({"presence_penalty": 1}, "counts must be given with presence_penalty"),
        ({"counts": ints([[0] * 4] * 2)}, "counts must have shape [L, vocabulary]"),
        (
            {"counts": ints([[0] * 5] * 2), "repetition_penalty": 0},
            "repetition_penalty must be positive and finite, got 0",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refuses(options, message):
    with pytest.raises(ValueError, match=re.escape(f"sample: {message}")):
        ops.sample(np.zeros((2, 5), np.float32), **options)
