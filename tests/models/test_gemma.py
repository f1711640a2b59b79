"""Gemma in the decoder, and its files as they are published."""

import json
import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import metalrt
from metalrt import models, ops
from metalrt._cli import checks
from metalrt.models._architectures import built_in
from metalrt.models._checkpoints.random import RandomTensors
from metalrt.models._checkpoints.safetensors import text_model
from metalrt.models._checkpoints.settings import Settings
from metalrt.models._checkpoints.weights import check
from metalrt.models._context import BareCaches
from metalrt.models._drafters import lookup
from metalrt.models._text.formats import GEMMA, answer_format
from scripts import fetch
from tests.models import checkpoints
from tests.models.checkpoints import converted
from tests.models.checkpoints.editing import edit_folder, edit_gguf
from tests.models.decoding import finish, prompt, small_chunks, tiny
from tests.models.loading.support import assert_matches, assert_refused, logits_of, relative_error

CPU = metalrt.device("cpu")
NAMES = "gemma3", "gemma4_moe", "gemma4_e2b"
CHAT = [
    {"role": "system", "content": "be brief"},
    {"role": "user", "content": " a boat"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "why"},
]


@pytest.mark.parametrize("name", NAMES)
def test_batches_cache_hits_and_drafts_when_the_rings_have_wrapped(rng, monkeypatch, name):
    """The judge is one pass over caches that keep every token."""
    small_chunks(monkeypatch, CPU, 24)
    model, shared = tiny(CPU, name), prompt(rng, 200)
    decoder = model.decoder(3, 500, "lookup")
    assert len({id(table) for table in decoder._runner.caches.tables.values()}) == 2
    monkeypatch.setattr(lookup.Lookup, "draft", lambda self: self._tokens[-1:] * 3)
    with decoder.sequence() as first:
        first.feed(shared)
    sequences = [decoder.sequence() for _ in range(3)]
    for sequence, ids in zip(sequences, (shared, shared + prompt(rng, 70), [5]), strict=True):
        sequence.start(ids, 12, stop=[])
    finish(decoder, *sequences)
    assert [x.cached_tokens for x in sequences] == [176, 176, 0]
    assert decoder.stats.accepted < decoder.stats.drafted

    network = model._network
    for sequence in sequences:
        ctx = BareCaches(CPU, network.caches, 500).at(0)
        logits = network.logits(network.forward(CPU.array([sequence.tokens]), ctx)).numpy()[0]
        assert logits[-13:-1].argmax(-1).tolist() == sequence.tokens[-12:]
        np.testing.assert_allclose(sequence.feed([]), logits[-1], rtol=0, atol=1e-4)


def test_layers_that_store_nothing_skip_a_prompts_unread_tokens(dev, monkeypatch):
    (tokens, logits), model = checkpoints.expected("gemma4_e2b"), tiny(dev, "gemma4_e2b")
    rows, last = [], model._network.inputs[-1]

    def watched(x, embedded):
        rows.append(x.shape[1])
        return last(x, embedded)

    monkeypatch.setattr(model._network, "inputs", [*model._network.inputs[:-1], watched])
    decoder = model.decoder(2, 64)
    first, second = decoder.sequence(), decoder.sequence()
    first.start(tokens[:25], 1, stop=[], logprobs=0)
    second.start(tokens[:40], 1, stop=[], logprobs=0)
    finish(decoder, first, second)
    for sequence, row in (first, logits[24]), (second, logits[39]):
        assert sequence.tokens[-1] == row.argmax()
        assert abs(sequence.logprobs[0].logprob - row.max() + np.logaddexp.reduce(row)) < 1e-4
    assert max(rows) == 2


@pytest.mark.parametrize(("name", "most"), [*zip(NAMES, (7, 14, 11), strict=True)])
def test_dispatches_of_a_layer(name, most):
    network, counts = tiny(CPU, name)._network, []
    bare = BareCaches(CPU, network.caches, 8)
    network.forward(
        CPU.array([[5]]), bare.at(0, tap=lambda *_: counts.append(CPU.counters.dispatches))
    )
    assert 7 <= np.diff(counts).max() <= most


@pytest.mark.parametrize("name", NAMES)
def test_the_demos_check_of_layers(name):
    assert max(checks.layer_errors(tiny(CPU, name)._network)) < 1e-4


@pytest.mark.parametrize("quantize", [None, "Q8_0"])
def test_activations_beyond_float16(dev, tmp_path, quantize):
    """Trained Gemma's residual stream and MLPs pass 65,504. Its weights are bfloat16, or QAT's."""
    import ml_dtypes

    def enlarge(tensors):
        for name, values in tensors.items():
            factor = 1e3 if "pre_feedforward" in name else 1e6 if "post_" in name else 1
            tensors[name] = (values * factor).astype(ml_dtypes.bfloat16)

    def widen(tensors):
        for name, values in tensors.items():
            rounded = ops.Weight.from_array(values, quantize=quantize) if values.ndim == 2 else None
            tensors[name] = rounded.dequantize() if rounded else values.astype(np.float32)

    source = edit_folder(checkpoints.tiny("gemma3"), tmp_path / "large", enlarge)
    tokens, _ = checkpoints.expected("gemma3")
    found = logits_of(source, tokens, dev, turns=(20, 1), quantize=quantize)
    exact = logits_of(edit_folder(source, tmp_path / "exact", widen), tokens, turns=(21,))
    assert relative_error(found, exact) < 5e-2


def test_the_unused_keys_and_values_of_layers_that_share_a_cache(tmp_path):
    def add(tensors):
        for name in "k_proj", "v_proj", "k_norm":
            like = tensors[f"model.layers.2.self_attn.{name}.weight"]
            tensors[f"model.layers.4.self_attn.{name}.weight"] = like + 1

    assert_matches(edit_folder(checkpoints.tiny("gemma4_e2b"), tmp_path, add), "gemma4_e2b")


def test_gemma4_unified_and_the_tokens_that_it_suppresses(tmp_path):
    def add(tensors):
        tensors["model.vision_embedder.pos_embedding"] = np.zeros(4, np.float32)

    settings = {"model_type": "gemma4_unified_text", "hidden_size_per_layer_input": None}
    source = edit_folder(checkpoints.tiny("gemma4"), tmp_path, add, **settings)
    (source / "generation_config.json").write_text(json.dumps({"suppress_tokens": [9, 7]}))
    assert_matches(source, "gemma4")
    assert models.load(source).sampling.logit_bias == {7: -math.inf, 9: -math.inf}


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "hidden_activation", "gelu"),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4_e2b", "num_kv_shared_layers", 3),
        ("gemma4_e2b", "vocab_size_per_layer_input", 300),
    ],
)
def test_refusals(tmp_path, name, key, value):
    assert_refused(edit_folder(checkpoints.tiny(name), tmp_path, **{key: value}), key)


@pytest.mark.parametrize(
    ("name", "form", "end"),
    [
        ("gemma3", "mlx", 5),
        ("gemma3_usual", "f32.gguf", 5),
        ("gemma4", "mlx", 7),
        ("gemma4", "f32.gguf", 7),
    ],
)
def test_conversions_keep_the_chat_and_its_end(name, form, end):
    ours, original = models.load(converted(name, form)), models.load(checkpoints.released(name))
    assert ours.tokenizer.chat(CHAT) == original.tokenizer.chat(CHAT)
    assert {1, end} <= {*ours._stop_tokens} & {*original._stop_tokens}


@pytest.mark.parametrize("name", ["gemma3_usual", "gemma4"])
def test_files_whose_marks_of_a_turn_are_typed_as_normal_tokens(tmp_path, name):
    def retype(metadata, _):
        metadata["tokenizer.ggml.token_type"][4:8] = [1] * 4

    source = converted(name, "f32.gguf")
    ours = models.load_tokenizer(edit_gguf(source, tmp_path / "qat.gguf", retype))
    assert ours.chat(CHAT) == models.load_tokenizer(source).chat(CHAT)


def test_the_released_4b_config_leaves_most_to_defaults():
    sizes = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    text = sizes | {"sliding_window": 1024, "rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    top = Settings(Path("config"), {"model_type": "gemma3", "text_config": text})
    architecture, config = text_model(top, built_in())
    check(partial(architecture.build, config), config, tensors := RandomTensors(), CPU)
    assert sum(math.prod(x.shape) for x in tensors.taken.values()) == 3_880_263_168


def as_ollama(name, path, drop, add):
    def change(metadata, tensors):
        for key in [
            key for key in metadata if key.endswith((*drop, "chat_template", "space_prefix"))
        ]:
            del metadata[key]
        metadata |= add
        for key in [key for key in tensors if key.endswith("down_exps.scale")]:
            tensors[key.replace("down_exps.scale", "gate_inp.per_expert_scale")] = tensors.pop(key)
        for spare in (
            "v.patch_embd.weight",
            "mm.input_projection.weight",
            "model.vision_tower.std_bias",
        ):
            tensors[spare] = tensors["output_norm.weight"]

    return edit_gguf(converted(name, "f32.gguf"), path, change)


def test_ollamas_gemma3(tmp_path):
    keys = {
        "rope.local.freq_base": 50.0,
        "rope.global.freq_base": 500.0,
        "mm.tokens_per_image": 256,
    }
    keys = {f"gemma3.{key}": x for key, x in (keys | {"final_logit_softcapping": 30.0}).items()}
    source = as_ollama("gemma3_usual", tmp_path / "blob", ("freq_base", "freq_base_swa"), keys)
    assert_matches(source, "gemma3_usual")
    ours = models.load_tokenizer(source)
    text = (
        "<bos><start_of_turn>user\nbe brief\n\na boat<end_of_turn>\n<start_of_turn>model\nyes"
        "<end_of_turn>\n<start_of_turn>user\nwhy<end_of_turn>\n<start_of_turn>model\n"
    )
    original = models.load_tokenizer(checkpoints.released("gemma3_usual"))
    assert ours.chat(CHAT) == original.encode(text, special=True)
    with pytest.raises(ValueError, match="Ollama, which leaves out the template for tools"):
        ours.chat([*CHAT, {"role": "tool", "content": "4"}])


def test_ollamas_larger_gemma3_get_the_scales_that_their_files_lack(tmp_path):
    """The 27B's 62 layers, as copies of 6."""

    def deepen(metadata, tensors):
        for name in [name for name in tensors if name.startswith("blk.")]:
            _, layer, rest = name.split(".", 2)
            tensors |= {f"blk.{i}.{rest}": tensors[name] for i in range(int(layer), 62, 6)}
        metadata["gemma3.block_count"] = 62

    drop = "scaling.type", "scaling.factor", "freq_base", "freq_base_swa", "rms_epsilon"
    source = as_ollama("gemma3_usual", tmp_path / "six", drop, {"gemma3.vision.block_count": 27})
    blocks = models.load(edit_gguf(source, tmp_path / "blob", deepen))._network.blocks
    for layer, base, factor in (4, 1e4, 1), (5, 1e6, 8):
        options = blocks[layer].sublayers[0].inner.options
        expected = base ** -np.linspace(0, 1, 16, endpoint=False) / factor
        np.testing.assert_allclose(options["rope"].frequencies.numpy(), expected, rtol=1e-6)
        assert options["scale"] == (64 / 4) ** -0.5


@pytest.mark.parametrize("name", ["gemma4_moe", "gemma4_e2b"])
def test_ollamas_gemma4_chats_as_googles_template_does(tmp_path, name):
    keys = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.pre": "gemma4"}
    source = as_ollama(name, tmp_path / "blob", (), keys | {"gemma4.audio.block_count": 12})
    assert_matches(source, name)
    template = (fetch.llama_cpp() / "models/templates/google-gemma-4-31B-it.jinja").read_text()
    with_it = edit_gguf(
        source,
        tmp_path / "google",
        lambda keys, _: keys.update({"tokenizer.chat_template": template}),
    )
    ours, theirs = models.load_tokenizer(source), models.load_tokenizer(with_it)
    for messages in CHAT, CHAT[1:]:
        ids = ours.chat(messages, enable_thinking=True)
        assert ids == theirs.chat(messages, enable_thinking=True)
        expected = theirs.decode(theirs.chat(messages))
        if name == "gemma4_e2b":  # whose template does not start an answer with an empty thought
            expected = expected.removesuffix("<|channel>thought\n<channel|>")
        assert ours.decode(ours.chat(messages)) == expected
    assert answer_format(ours.chat_template) is GEMMA
