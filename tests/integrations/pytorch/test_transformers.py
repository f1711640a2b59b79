"""A patched transformers model against the stock one."""

import copy
import runpy
import sys
from pathlib import Path

import pytest

from tests.integrations.pytorch import models
from tests.integrations.pytorch.models import QWEN, assert_close, dispatches, new_cache
from tests.support.extras import run_example

pytestmark = pytest.mark.usefixtures("inference")


def step(model, tokens, cache):
    """The cache is the fourth argument under either of its names."""
    return model(tokens, None, None, cache).logits


def generate(model, tokens, count=8, **options):
    options |= {"do_sample": False, "max_new_tokens": count}
    return model.generate(tokens, attention_mask=(tokens != 0).long(), **options)


@pytest.mark.filterwarnings("ignore:.*past_key_values")
@pytest.mark.parametrize("kind", models.KINDS)
def test_a_left_padded_batch_and_a_second_turn_give_the_stock_tokens(
    torch, place, pair, prompt, kind
):
    first, reply = prompt(3, 70), prompt(3, 5)
    first[1, :9] = first[2, :68] = 0

    def converse(model):
        options = {"past_key_values": new_cache(model)}
        tokens = generate(model, first, **options)
        return generate(model, torch.cat([tokens, reply], 1), **options).tolist()

    stock, patched = pair(kind)
    before = dispatches(place)
    expected = converse(stock)
    assert dispatches(place) == before, "another model was affected"
    assert converse(patched) == expected
    assert dispatches(place) >= before + 2 * 16
    assert len(set(expected[0][-8:])) > 2


@pytest.mark.parametrize("kind", models.KINDS)
def test_logits_without_a_cache(pair, prompt, kind):
    for tokens in (prompt(2, 1), prompt(2, 37)):
        stock, patched = (model(tokens, use_cache=False).logits for model in pair(kind))
        assert_close(patched, stock)


def test_stock_and_patched_steps_share_one_cache(pair, prompt):
    stock, patched = pair()
    mixed, plain = new_cache(stock), new_cache(stock)
    for turn, length in enumerate((2, 1, 1, 20, 3, 1, 1)):
        tokens = prompt(2, length)
        model = stock if turn in (2, 5) else patched
        assert_close(step(model, tokens, mixed), step(stock, tokens, plain))
        assert mixed.get_seq_length() == plain.get_seq_length()
        assert mixed.layers[0].conv_states[0].shape == plain.layers[0].conv_states[0].shape


def test_a_recording_cache_rolls_back_as_with_the_stock_model(pair, prompt):
    chunks = [(prompt(2, n), drop) for n, drop in ((2, 0), (5, 2), (1, 1), (3, 3), (1, 0), (4, 1))]

    def run(model):
        cache = new_cache(model)
        # Older releases record only the convolution's inputs.
        newer = hasattr(cache, "get_recurrent_states_to_keep")
        cache.activate_past_recording(**({"recurrent_states_to_keep": 3} if newer else {}))
        for tokens, drop in chunks:
            yield step(model, tokens, cache)
            cache.crop(-drop)

    for expected, logits in zip(*map(run, pair()), strict=True):
        assert_close(logits, expected)


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"cache_implementation": "static", "disable_compile": True}],
    ids=["beams", "static cache"],
)
def test_other_ways_to_generate(pair, prompt, options):
    tokens = prompt(2, 11)
    stock, patched = ([generate(m, tokens, **options).tolist() for _ in range(2)] for m in pair())
    assert patched == stock


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_are_as_near_to_float32_as_the_stock_model(torch, pair, prompt, dtype):
    tokens = prompt(2, 40)

    def run(model):
        cache = new_cache(model)
        return torch.cat([step(model, part, cache) for part in tokens.split([37, 1, 2], 1)], 1)

    stock, patched = pair()
    exact = run(stock)
    errors = [(run(model.to(getattr(torch, dtype))) - exact).norm() for model in (stock, patched)]
    assert errors[1] < 1.5 * errors[0]


@pytest.mark.parametrize("autocasts", [(True, False, False), (False, True, False)])
def test_autocast_may_come_and_go_on_one_cache(torch, place, pair, prompt, autocasts):
    tokens = prompt(2, 11)

    def run(model):
        cache = new_cache(model)
        for part, enabled in zip(tokens.split([9, 1, 1], 1), autocasts, strict=True):
            with torch.autocast(place, torch.float16, enabled):
                logits = step(model, part, cache)
        return logits

    stock, patched = pair()
    assert_close(run(patched), stock(tokens).logits[:, -1:], 1e-2)


def test_the_indexer_takes_padding_anywhere_and_works_in_tiles(pair, prompt, monkeypatch):
    monkeypatch.setattr("metalrt.integrations._patches.deepseek._TILE_SCORES", 2 * 12 * 7)
    tokens = prompt(2, 48)
    mask = tokens > 0  # the padding keeps random tokens: equal keys would tie
    mask[0, 10:17] = mask[1, 40:] = False
    stock, patched = (model(tokens, mask.long()).logits for model in pair("deepseek_v4"))
    assert_close(patched[mask], stock[mask])


def test_unpatch_and_copies(integration, place, pair, prompt):
    tokens = prompt(1, 5)
    stock, patched = pair()
    twin = copy.deepcopy(integration.patch(patched))
    assert integration.unpatch(integration.unpatch(patched)) is patched
    before = dispatches(place)
    assert patched(tokens).logits.equal(stock(tokens).logits)
    assert dispatches(place) == before
    patched.model.layers[0].linear_attn.out_proj.weight.zero_()
    assert_close(twin(tokens).logits, stock(tokens).logits)
    assert dispatches(place) > before
    assert twin.state_dict().keys() == stock.state_dict().keys()
    assert len(twin.model._forward_pre_hooks) == 1
    assert not integration.unpatch(twin).model._forward_pre_hooks


def test_offloaded_weights(integration, place, pair, prompt):
    from accelerate import cpu_offload

    tokens = prompt(1, 5)
    stock, patched_first = pair()
    patched_last = integration.patch(cpu_offload(copy.deepcopy(stock), place))
    for model in (cpu_offload(patched_first, place), patched_last):
        before = dispatches(place)
        assert_close(model(tokens).logits, stock(tokens).logits)
        assert dispatches(place) > before
        before = dispatches(place)
        assert_close(integration.unpatch(model)(tokens).logits, stock(tokens).logits)
        assert dispatches(place) == before


def test_training_is_refused_and_leaves_the_cache_alone(torch, pair, prompt):
    _, patched = pair()
    cache = new_cache(patched)
    with torch.enable_grad(), pytest.raises(ValueError, match="no_grad"):
        step(patched, prompt(1, 3), cache)
    assert not cache.layers[0].has_previous_state[0]


def test_models_that_cannot_be_patched(torch, integration):
    with pytest.raises(TypeError, match="model must be a torch"):
        integration.patch("Qwen/Qwen3.5-0.8B")
    with pytest.raises(ValueError, match="got a Linear with neither"):
        integration.patch(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="must use SiLU, got 'gelu'"):
        integration.patch(models.build(QWEN, "cpu", hidden_act="gelu"))


@pytest.mark.parametrize("kind", [QWEN, "qwen3_next", "deepseek_v4"])
def test_decoding_adds_no_wait_and_no_host_copy(cuda, torch, integration, kind):
    def profile(model):
        cache, tokens = new_cache(model), torch.ones(1, 20, dtype=torch.long, device="cuda")
        step(model, tokens, cache), step(model, tokens[:, :1], cache)
        with torch.profiler.profile() as profiler:
            step(model, tokens[:, :1], cache)
            torch.cuda.synchronize()
        return [event.name for event in profiler.events()]

    def count(names, *words):
        return sum(any(word in name for word in words) for name in names)

    model, waits = models.build(kind, "cuda"), cuda.counters.waits
    stock, patched = profile(model), profile(integration.patch(model))
    ours = ("gdn_", "delta_", "indexer_")
    assert count(patched, *ours) > count(stock, *ours), "the profiler must see our kernels"
    for words in (("Synchronize",), ("HtoD",), ("DtoH",)):
        assert count(patched, *words) <= count(stock, *words)
    assert cuda.counters.waits == waits


def test_the_example_streams_the_stock_text(place, tmp_path, monkeypatch, capsys):
    from tokenizers import Tokenizer, pre_tokenizers
    from tokenizers.models import WordLevel
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(WordLevel({f"w{i}": i for i in range(128)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    models.build(QWEN, "cpu").save_pretrained(tmp_path)
    path = Path(__file__).parents[3] / "examples" / "generate.py"

    def run(*flags):
        options = ["--tokens=12", f"--device={place}", *flags]
        monkeypatch.setattr(sys, "argv", [path.name, str(tmp_path), "w5 w9 w77", *options])
        runpy.run_path(str(path), run_name="__main__")
        return capsys.readouterr()

    stock, before = run("--stock"), dispatches(place)
    patched = run()
    assert dispatches(place) > before
    assert patched.out == stock.out
    assert len(patched.out.split()) >= 10
    assert "prompt: 3 tokens" in patched.err and "11 tokens at" in patched.err
    if place == "cpu":
        alone = run_example("generate.py", tmp_path, "w5 w9 w77", "--tokens=12", "--device=cpu")
        assert alone.startswith(stock.out)
