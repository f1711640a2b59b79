"""Drafts from a model's own head. Equal text proves nothing, so its logits are judged."""

import gc
import io
import weakref

import numpy as np
import pytest
from safetensors.numpy import save_file

import metalrt
from metalrt import models
from metalrt._cli import main
from metalrt.models._decoding.depth import Depth
from metalrt.models._decoding.rounds import Rounds
from metalrt.models._drafters import open_drafter
from metalrt.models._source import HEAD_FILES
from tests.models import checkpoints, heads
from tests.models.checkpoints.editing import edit_folder, edit_gguf
from tests.models.decoding import (
    VOCABULARY,
    assert_goes_on_as_new,
    assert_nothing_leaked,
    finish,
    fresh,
    prompt,
    small_chunks,
)

CPU = metalrt.device("cpu")
NAMES = "qwen3_5", "qwen3_5_moe", "qwen3_next"
BIAS = dict.fromkeys(range(10, 16), 60.0)
COSTS = [1, 1.3, 1.55, 1.8]


def load(name="qwen3_5", dev=CPU):
    return models.load(checkpoints.released(name), device=dev)


def hot(seed=0):
    return models.Sampling(temperature=3, logit_bias=BIAS, seed=seed)


def assert_twins(seen, name):
    assert seen
    for tokens, drafts, logits in seen:
        np.testing.assert_allclose(logits, heads.twin(name)(tokens, drafts), rtol=0, atol=1e-4)


def check_rounds(monkeypatch, model, name, prompts, count):
    heads.fix_rows(monkeypatch, 4, 4, 1, 2, 4, 3)
    decoder = model.decoder(len(prompts), context=64, draft="mtp")
    seen, sequences = heads.spy(monkeypatch, decoder, BIAS), [decoder.sequence() for _ in prompts]
    for seed, (sequence, ids) in enumerate(zip(sequences, prompts, strict=True)):
        sequence.start(ids, count, hot(seed), stop=[])
    finish(decoder, *sequences)
    assert 0 < decoder.stats.accepted < decoder.stats.drafted
    assert_twins(seen, name)
    return seen


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("counter")
    source = checkpoints.tiny("qwen3_5")
    return edit_folder(source, folder, heads.counting, tie_word_embeddings=False)


@pytest.fixture
def priced(monkeypatch):
    """Rounds cost what they might on a real model, whatever this machine measures."""
    monkeypatch.setattr(Rounds, "_measure", lambda _, __, n: np.repeat([0, *COSTS], n).tolist())


@pytest.mark.parametrize("name", NAMES[:2])
def test_each_depth_matches_the_twin_over_rounds(dev, rng, monkeypatch, name):
    seen = check_rounds(monkeypatch, load(name, dev), name, [prompt(rng, 1), prompt(rng, 19)], 16)
    assert {len(drafts) for _, drafts, _ in seen} == {1, 2, 3}


@pytest.mark.parametrize(("name", "form"), [*((x, "f32.gguf") for x in NAMES), (NAMES[2], None)])
def test_the_head_of_ggufs_extra_block_and_of_qwen3_next(rng, monkeypatch, name, form):
    source = checkpoints.converted(name, form) if form else checkpoints.released(name)
    check_rounds(monkeypatch, models.load(source, device=CPU), name, [prompt(rng, 5)], 40)


@pytest.mark.parametrize("name", NAMES[:2])
def test_the_head_under_ollamas_first_names(rng, tmp_path, monkeypatch, name):
    """Its gains lack their 1, its experts lie apart, and only its layer's modules are renamed."""

    def as_ollama(metadata, tensors):
        architecture = metadata["general.architecture"]
        metadata[f"{architecture}.block_count"] -= metadata.pop(
            f"{architecture}.nextn_predict_layers"
        )
        block = f"blk.{metadata[f'{architecture}.block_count']}."
        for old in [key for key in tensors if key.startswith(block)]:
            data, kind = tensors.pop(old)
            if "nextn" not in old and "_exps" not in old:
                tensors[old.replace(block, "mtp.layers.0.")] = data - ("_norm" in old), kind
        for key, data in heads.head_of(name).items():
            if "layers" not in key or ".experts." in key:
                tensors[key] = data, 0

    path = edit_gguf(checkpoints.converted(name, "f32.gguf"), tmp_path / "blob", as_ollama)
    check_rounds(monkeypatch, models.load(path, device=CPU), name, [prompt(rng, 5)], 40)


def test_forks_truncation_hits_and_preemption_leave_the_twins_drafts(rng, monkeypatch):
    small_chunks(monkeypatch, CPU, 64)
    heads.fix_rows(monkeypatch, 4)
    model, ids = load(), prompt(rng, 150)
    decoder = model.decoder(3, context=192, draft="mtp")
    seen = heads.spy(monkeypatch, decoder, BIAS)

    def run(sequence, new, count=6):
        list(sequence.generate(new, count, hot(), stop=[]))
        return sequence.cached_tokens

    with decoder.sequence() as first:
        run(first, ids)
        with first.fork() as fork:
            run(fork, [3]), run(first, [4])
        first.truncate(131)
        run(first, [])
    # The first token after the shared pages differs, and with it the head's entry there.
    with decoder.sequence() as second:
        assert run(second, ids[:128] + prompt(rng, 20)) == 128
    with decoder.sequence() as third:
        third.start(ids[:60], 24, hot(), stop=[])
        for _ in range(4):
            decoder.step()
        decoder._engine.call(decoder._engine.scheduler.preempt)
        assert third._request.computed == 0
        finish(decoder, third)
    assert_twins(seen, "qwen3_5")
    assert_nothing_leaked(decoder)


def test_a_hit_gives_the_drafts_the_bits_of_a_miss_on_the_cpu(rng, monkeypatch):
    heads.fix_rows(monkeypatch, 4)
    model = models.load(checkpoints.released("qwen3_5"), device=CPU, quantize="Q8_0")
    decoder, ids, runs = model.decoder(context=128, draft="mtp"), prompt(rng, 90), []
    seen = heads.spy(monkeypatch, decoder, BIAS)
    for cached in (0, 64):
        with decoder.sequence() as sequence:
            list(sequence.generate(ids, 9, hot(), stop=[]))
            assert sequence.cached_tokens == cached
        runs.append([logits for _, _, logits in seen])
        seen.clear()
    np.testing.assert_array_equal(*runs)


@pytest.mark.usefixtures("priced")
def test_right_drafts_are_all_accepted_at_one_replay_and_one_wait_a_round(dev, counter):
    model = models.load(counter, device=dev)
    decoder = model.decoder(2, context=64, draft="mtp")
    sequences = [decoder.sequence() for _ in range(2)]
    sequences[0].start([7], 25, stop=[]), sequences[1].start([9, 2, 30], 25, stop=[])
    for _ in range(3):
        decoder.step()
    before = dev.counters
    decoder.step()
    assert dev.counters.replays - before.replays == 1
    assert dev.counters.waits - before.waits == (dev.kind != "cpu")
    finish(decoder, *sequences)
    assert [s.tokens[-25:] for s in sequences] == [list(range(8, 33)), list(range(31, 56))]
    assert (decoder.stats.rounds, decoder.stats.drafted, decoder.stats.accepted) == (6, 36, 36)


@pytest.mark.usefixtures("priced")
def test_the_command_line_takes_the_name(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO()))
    folder = checkpoints.released("qwen3_5")
    assert not main(["generate", "Hi", f"--model={folder}", "--draft=mtp", "--max-tokens=13"])
    assert "drafts: " in capsys.readouterr().err


def test_a_constraint_rejects_the_drafts_that_it_forbids(dev, counter, monkeypatch):
    heads.fix_rows(monkeypatch, 4, 1)
    decoder = models.load(counter, device=dev).decoder(context=32, draft="mtp")

    def allowed(new):
        return np.isin(np.arange(VOCABULARY), [40] if len(new) == 3 else range(64))

    tokens = decoder.sequence().generate([7], 9, stop=[], constraint=allowed)
    assert list(tokens) == [8, 9, 10, 40, 41, 42, 43, 44, 45]
    assert (decoder.stats.drafted, decoder.stats.accepted) == (6, 5)


@pytest.mark.usefixtures("priced")
@pytest.mark.parametrize("name", NAMES)
def test_wrong_drafts_give_the_plain_text_in_mostly_plain_rounds(rng, name):
    model, ids, settings = load(name), prompt(rng, 5), models.Sampling(repetition_penalty=1.5)
    decoder = model.decoder(context=256, draft="mtp")
    sequence = decoder.sequence()
    plain = list(fresh(model).generate(ids, 200, settings, stop=[]))
    assert list(sequence.generate(ids, 200, settings, stop=[])) == plain
    assert 0 < decoder.stats.drafted < 40
    assert_goes_on_as_new(model, sequence)


def test_greedy_text_is_the_plain_text_at_the_depths_that_are_measured(dev, rng):
    model, ids = load(dev=dev), prompt(rng, 3)
    sequence = model.decoder(context=10, draft="mtp").sequence()
    assert list(sequence.generate(ids, None, stop=[])) == list(
        fresh(model).generate(ids, 7, stop=[])
    )


def _has_the_distribution(dev, folder, monkeypatch, count=3000):
    """Kolmogorov and Smirnov's test, at a level of 1e-4, with a head that is too sure."""
    heads.fix_rows(monkeypatch, 4, 2, 3)
    edit_folder(checkpoints.tiny("qwen3_5"), folder, lambda x: x.update(heads.bigram(x, 0, 1.5)))
    decoder = models.load(folder, device=dev).decoder(context=count + 1, draft="mtp")
    settings = models.Sampling(temperature=1.5, top_k=12, seed=0)
    tokens = [5, *decoder.sequence().generate([5], count, settings, stop=[])]
    assert decoder.stats.accepted / decoder.stats.drafted > 0.2
    logits = fresh(models.load(folder, device=CPU), count).feed(tokens[:-1], all_logits=True)
    chances = np.exp(logits / 1.5) * (logits >= np.sort(logits)[:, [-12]])
    chances /= chances.sum(1, keepdims=True)
    own = chances[np.arange(count), tokens[1:]]
    jitter = np.random.default_rng(0).random(count)
    places = (chances * (chances > own[:, None])).sum(1) + jitter * own
    gaps = np.abs(np.sort(places) - (np.arange(count) + 0.5) / count)
    return own.min() > 0 and gaps.max() < 2.23 / count**0.5


def test_sampled_text_has_the_models_distribution(tmp_path, monkeypatch):
    assert _has_the_distribution(CPU, tmp_path, monkeypatch)


def test_sampled_text_has_the_models_distribution_on_a_gpu(cuda, tmp_path, monkeypatch):
    assert _has_the_distribution(cuda, tmp_path, monkeypatch)


def test_drafts_that_shared_one_uniform_would_not_have_it(tmp_path, monkeypatch):
    uniforms = metalrt.ops.uniforms

    def shared(seeds, positions, count):
        return uniforms(seeds, positions, 1)._broadcast((len(seeds), count))

    monkeypatch.setattr(metalrt.ops, "uniforms", shared)
    assert not _has_the_distribution(CPU, tmp_path, monkeypatch)


def _speed(depth, chance, costs, rng, rounds=4000):
    """Tokens in the time of a plain one, where each draft has that chance."""
    tokens = time = 0
    for _ in range(rounds):
        drafted = depth.rows(costs) - 1
        accepted = min(rng.geometric(1 - chance) - 1, drafted)
        depth.note(drafted, accepted)
        tokens, time = tokens + 1 + accepted, time + costs[drafted]
    return tokens / time


@pytest.mark.parametrize("costs", [COSTS, [1, 1.1, 1.2, 1.3], [1, 1.3, 2, 2.9], [1, 2, 3, 4]])
def test_the_depth_stays_near_the_best_as_the_acceptance_changes(rng, costs):
    depth = Depth(4)
    for chance in (0.9, 0.0, 0.7, 0.2, 0.95, 0.5):
        best = max(np.cumsum(chance ** np.arange(4)) / costs)
        assert _speed(depth, chance, costs, rng) > 0.95 * best


def _check_mlx(dev, tmp_path, monkeypatch, file, prefix, shifted):
    """The head has the model's own logits, if its gains are read rightly."""

    def add_head(tensors):
        head = {
            prefix + name[4:]: x + (shifted and "norm" in name)
            for name, x in heads.bigram(tensors, added=1).items()
        }
        if file:
            (tmp_path / file).parent.mkdir(exist_ok=True)
            save_file(head, tmp_path / file)
        else:
            tensors |= head

    heads.fix_rows(monkeypatch, 4)
    model = models.load(
        edit_folder(checkpoints.converted("qwen3_5", "mlx"), tmp_path, add_head), device=dev
    )
    decoder = model.decoder(context=32, draft="mtp")
    seen = heads.spy(monkeypatch, decoder, {})
    list(decoder.sequence().generate([5], 2, stop=[]))
    ((tokens, drafts, logits),) = seen
    own = fresh(model).feed(tokens + drafts[:-1], all_logits=True)[-3:]
    np.testing.assert_allclose(logits, own, atol=0.05 * own.max())  # the norms' eps differs


@pytest.mark.parametrize("shifted", [False, True])
def test_a_head_among_mlxs_weights_with_or_without_the_1_in_its_gains(
    dev, tmp_path, monkeypatch, shifted
):
    _check_mlx(dev, tmp_path, monkeypatch, None, "language_model.mtp.", shifted)


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize(
    ("file", "prefix"), [(HEAD_FILES[0], ""), *((x, "mtp.") for x in HEAD_FILES)]
)
def test_a_head_in_a_file_beside_mlxs_weights(tmp_path, monkeypatch, file, prefix, shifted):
    _check_mlx(CPU, tmp_path, monkeypatch, file, prefix, shifted)


def test_the_head_is_loaded_when_it_is_asked_for_and_once(tmp_path):
    dev = metalrt.Device("cpu")
    model = load(dev=dev)
    assert model.nbytes == models.load(checkpoints.tiny("qwen3_5"), device=CPU).nbytes
    before = dev.counters.live_bytes
    open_drafter("mtp", model._network)
    assert dev.counters.live_bytes - before >= sum(
        x.nbytes for x in heads.head_of("qwen3_5").values()
    )
    first, second = (model.decoder(1, 8, "mtp")._runner.passes.drafter for _ in range(2))
    assert first.head is second.head

    network = weakref.ref(model._network)
    gc.disable()
    try:
        del model, first, second
        assert network() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("name", "form"),
    [("llama", None), ("qwen3_5", None), ("qwen3_5", "mlx"), ("qwen3_5_moe", "mixed.gguf")],
)
def test_a_checkpoint_without_a_head_says_so(name, form):
    source = checkpoints.converted(name, form) if form else checkpoints.tiny(name)
    with pytest.raises(ValueError, match=r"prediction head .* this checkpoint has none"):
        models.load(source, device=CPU).decoder(draft="mtp")


def test_a_damaged_head_is_refused_only_when_it_is_asked_for(tmp_path):
    head, path = heads.head_of("qwen3_5"), tmp_path / "mtp.safetensors"
    edit_folder(checkpoints.tiny("qwen3_5"), tmp_path)
    path.write_text("version https://git-lfs")
    model = models.load(tmp_path, device=CPU)
    with pytest.raises(ValueError, match=r"mtp\.safetensors: this is a Git LFS pointer"):
        model.decoder(draft="mtp")
    del head["mtp.norm.weight"]
    save_file(head, path)
    with pytest.raises(ValueError, match=r"tensor mtp\.norm\.weight is missing"):
        model.decoder(draft="mtp")
