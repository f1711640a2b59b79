"""The drafters against the `dflash` package, on random checkpoints."""

import dataclasses
import json
import re

import gguf
import numpy as np
import pytest
import torch
from dflash import model as dflash
from safetensors.numpy import load_file, save_file

import metalrt
from metalrt import Batch
from metalrt.models._context import Context
from metalrt.models._drafters import load_drafter
from metalrt.models._load import random_network
from tests.models.drafts import write_draft
from tests.support.arrays import assert_close, get, normal

VOCABULARY, WIDTH, DEPTH, PAGE = 90, 64, 6, 16
TARGET = {
    "model_type": "qwen3",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 1,
    "head_dim": 32,
    "intermediate_size": 32,
    "max_position_embeddings": 64,
}
DRAFTS = {
    "v1": {"version": 1},
    "v1, default layers, causal": {
        "version": 1,
        "is_causal": True,
        "dflash_config": {"target_layer_ids": None},
    },
    "v2": {},
    "v2, bidirectional": {"is_causal": False, "dflash_config": {"conv_kernel_size": 3}},
    "v2, window within the block": {"is_causal": False, "sliding_window": 3},
}


def write(folder, **changes):
    return write_draft(folder, VOCABULARY, WIDTH, DEPTH, **changes)


class Judge:
    """One sequence in the package's model, which is given each context a round late."""

    def __init__(self, model, target):
        self.model, self.cache, self.position = model, dflash._make_cache(model.config), 0
        self.table = torch.from_numpy(target.table.dequantize())
        self.head = torch.from_numpy(target.output.weight.dequantize())

    def round(self, features, anchor):
        """The block's hidden states, [1, R, D]."""
        model, first = self.model, self.position
        self.position += len(features)
        block = [anchor] + [model.mask_token_id] * (model.block_size - 1)
        hidden = model(
            target_hidden=torch.from_numpy(features)[None],
            noise_embedding=self.table[block][None],
            position_ids=torch.arange(first, self.position + len(block))[None],
            past_key_values=self.cache,
            use_cache=True,
        )
        dflash._crop_to(self.cache, self.position)
        return hidden

    def logits(self, hidden):
        return hidden @ self.head.T

    def drafts(self, hidden, anchor):
        if not isinstance(self.model, dflash.DFlash2DraftModel):
            return self.logits(hidden[0, 1:]).argmax(-1).tolist()
        tokens, *_ = self.model.propose(hidden[:, 1:], torch.tensor([anchor]), self.logits, 0)
        return tokens[0].tolist()


class Lanes:
    """Two sequences in swapped slots, on scattered pages that hold NaN."""

    def __init__(self, drafter):
        self.drafter, self.device = drafter, drafter.target.device
        caches = {
            cache: self.device.array(np.full((6, PAGE, *cache.shape), np.nan), cache.dtype)
            for cache in drafter.caches
        }
        table, self.slots = self.ints([[4, 0, 3], [1, 5, 2]]), self.ints([1, 0])
        self.step = Context(caches, {None: table}, self.ints([0, 0]), Batch(slots=self.slots))

    def ints(self, values):
        return self.device.array(np.int32(values))

    def absorb(self, features, lengths):
        batch = Batch(slots=self.slots, lengths=self.ints(lengths))
        step = dataclasses.replace(self.step, _batch=batch)
        self.drafter.observe(None, self.device.array(features), step)

    def advance(self, counts):
        self.step._start_pos.copy_from(get(self.step._start_pos) + np.int32(counts))


def start(dev, folder, rng, **changes):
    """Lanes that have absorbed prompts longer than the window, with their judges and contexts."""
    model, target = write(folder, **changes), random_network(TARGET, device=dev, format="F32")
    drafter = load_drafter(folder, target)
    assert (drafter.rows, list(drafter.target_layers)) == (4, model.target_layer_ids)
    lanes, lengths = Lanes(drafter), [14, 9]
    features = normal(rng, (2, 14, 2 * WIDTH))
    lanes.absorb(features, lengths)
    lanes.advance(lengths)
    contexts = [rows[:length] for rows, length in zip(features, lengths, strict=True)]
    return lanes, [Judge(model, target) for _ in lengths], contexts


@pytest.mark.parametrize("name", DRAFTS)
def test_rounds_match_the_dflash_package(dev, tmp_path, rng, name):
    lanes, judges, contexts = start(dev, tmp_path, rng, **DRAFTS[name])
    anchors = lanes.ints([0, 0])
    with dev.capture() as graph:
        hidden = lanes.drafter.hidden(anchors, lanes.step)
        draft = lanes.drafter.propose(anchors, lanes.step)
    for keep in ([3, 1], [1, 4], [2, 2]):
        tokens = rng.integers(VOCABULARY, size=2).tolist()
        anchors.copy_from(np.int32(tokens))
        graph.replay()
        for lane, judge in enumerate(judges):
            expected = judge.round(contexts[lane], tokens[lane])
            assert_close(get(hidden)[lane], expected[0].numpy(), 1e-4)
            assert get(draft.tokens)[lane].tolist() == judge.drafts(expected, tokens[lane])
        # The rejected rows are absorbed too, and must leave no trace.
        features = normal(rng, (2, 4, 2 * WIDTH))
        lanes.absorb(features, [4, 4])
        lanes.advance(keep)
        contexts = [rows[:count] for rows, count in zip(features, keep, strict=True)]


@pytest.mark.parametrize("version", [1, 2])
def test_sampled_drafts_have_the_chances_of_the_dflash_package(dev, tmp_path, rng, version):
    lanes, (judge, _), contexts = start(dev, tmp_path, rng, version=version)
    temperature, uniforms = dev.array([0.7, 0.7]), dev.array(rng.random((2, 3), np.float32))
    draft = get(lanes.drafter.propose(lanes.ints([5, -1]), lanes.step, temperature, uniforms))
    assert draft.tokens[1].tolist() == [-1] * 3
    hidden = judge.round(contexts[0], 5)
    for row, previous in enumerate([5, *draft.tokens[0, :-1].tolist()]):
        state = hidden[:, row + 1 : row + 2]
        if version == 1:
            chances = dflash._sampling_probs(judge.logits(state), 0.7, top_k=16)[0, 0]
        else:
            _, tokens, q = judge.model.propose(state, torch.tensor([previous]), judge.logits, 0.7)
            chances = torch.zeros(VOCABULARY).scatter(0, tokens[0, 0], q[0, 0])
        ours = np.bincount(draft.candidates[0, row], draft.probabilities[0, row], VOCABULARY)
        assert_close(ours, chances.numpy(), 1e-3)


def test_bfloat16_is_near_the_dflash_package(dev, tmp_path, rng):
    lanes, (judge, _), contexts = start(dev, tmp_path, rng, dtype="bfloat16")
    hidden = lanes.drafter.hidden(lanes.ints([5, 6]), lanes.step)
    # About ten products follow one another, and on a GPU each may round its inputs to 16 bits.
    assert_close(get(hidden)[0], judge.round(contexts[0], 5)[0].numpy(), 3e-2)
    assert lanes.drafter.successor.dtype.name == "bfloat16"


@pytest.fixture(scope="module")
def target():
    return random_network(TARGET, device=metalrt.device("cpu"), format="F32")


def test_quantize_rounds_the_matrices(tmp_path, target):
    model, kind = write(tmp_path), gguf.GGMLQuantizationType.Q8_0
    drafter = load_drafter(tmp_path, target, quantize="Q8_0")
    expected = gguf.quants.dequantize(gguf.quants.quantize(model.fc.weight.numpy(), kind), kind)
    assert_close(drafter.merge.dequantize(), expected, 1e-6)
    assert drafter.nbytes < load_drafter(tmp_path, target).nbytes / 3


@pytest.mark.parametrize("causal", [False, True])
def test_reads_the_spellings_of_other_exporters(tmp_path, target, causal):
    write(tmp_path, num_target_layers=target.depth + 1, dflash_config={"causal": causal})
    assert [x.options["causal"] for x in load_drafter(tmp_path, target).attentions] == [causal] * 2


def test_loads_what_save_pretrained_writes(tmp_path, target):
    model = write(tmp_path / "released")
    model.save_pretrained(tmp_path / "saved")
    successor = load_drafter(tmp_path / "saved", target).successor
    np.testing.assert_array_equal(
        get(successor), model.candidate_selector.successor_codebook.weight
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["Qwen3ForCausalLM"]}, "architectures must name a draft model"),
        ({"architectures": ["DFlashDraftModel"]}, "is unexpected"),
        ({"model_type": "llama"}, "model_type must be 'qwen3'"),
        ({"hidden_size": 128}, "hidden_size must be the target's, 64, got 128"),
        ({"vocab_size": 91}, "vocab_size must be the target's, 90"),
        ({"num_target_layers": 8}, "num_target_layers must be the target's, 6"),
        ({"attention_bias": True}, "attention_bias must be False"),
        ({"layer_types": ["linear_attention"] * 2}, "layer_types must be full_attention or"),
        ({"layer_types": None}, "layer_types must say which layers"),
        ({"sliding_window": None}, "sliding_window must be an integer"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping must be 0.0"),
        ({"own": {"output_multiplier": 0.5}}, "output_multiplier must be 1.0"),
        ({"own": {"shift_labels": True}}, "shift_labels must be absent from dflash_config"),
        ({"own": {"block_size": 1}}, "block_size must leave room for a draft"),
        ({"own": {"mask_token_id": 90}}, "mask_token_id must be an integer in 0..89"),
        ({"own": {"target_layer_ids": [0, 6]}}, "must name some of the target's 6 layers"),
        ({"own": {"target_layer_ids": [0]}}, "fc.weight must have shape [64, 64], got [64, 128]"),
        ({"own": {"conv_group_size": 24}}, "conv_group_size must divide the 64 channels"),
        ({"own": {"selector_top_k": 33}}, "selector_top_k must be an integer in 1..32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refuses_a_config_by_name_before_it_allocates(tmp_path, target, changes, message):
    write(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | changes
    config["dflash_config"] |= config.pop("own", {})
    (tmp_path / "config.json").write_text(json.dumps(config))
    before = target.device.counters.live_bytes
    with pytest.raises(ValueError, match=f"{re.escape(str(tmp_path))}.*{re.escape(message)}"):
        load_drafter(tmp_path, target)
    assert target.device.counters.live_bytes <= before


def test_refuses_a_missing_tensor_and_a_gguf_file(tmp_path, target):
    write(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["layers.1.mlp_conv.base_kernel"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"tensor layers\.1\.mlp_conv\.base_kernel is missing"):
        load_drafter(tmp_path, target)
    (tmp_path / "draft.gguf").touch()
    with pytest.raises(ValueError, match="a draft must be a folder of safetensors"):
        load_drafter(tmp_path / "draft.gguf", target)
