"""What the decoder and the drafters ask of a network, and networks of random weights."""

import dataclasses

import numpy as np
import pytest

import metalrt
from metalrt.models._checkpoints.random import FORMATS
from metalrt.models._context import BareCaches
from metalrt.models._load import load_network, random_network
from tests.models import checkpoints
from tests.models.checkpoints.configs import CONFIGS, WIDE

CPU = metalrt.device("cpu")


def new_pass(network, **options):
    return BareCaches(network.device, network.caches, 32).at(0, **options)


def test_tap_sees_the_stream_after_each_layer():
    network, seen = load_network(checkpoints.tiny("qwen3_5")).network, {}
    x = network.forward(CPU.array([[5, 6, 7]]), new_pass(network, tap=seen.__setitem__))
    assert list(seen) == list(range(network.depth))
    assert seen[2] is x
    assert not np.allclose(seen[0].numpy(), seen[1].numpy())


def test_commits_advance_the_states_by_the_accepted_rows_only():
    network = load_network(checkpoints.tiny("qwen3_5")).network
    tokens, expected = checkpoints.expected("qwen3_5")
    plain = new_pass(network)
    held = dataclasses.replace(plain, _batch=metalrt.Batch(keep=[0]), _commits=[])
    network.forward(CPU.array([[*tokens[:3], 9, 9]]), held)
    assert len(held._commits) == 2
    for commit in held._commits:
        commit(metalrt.Batch(keep=[3]))
    plain._start_pos.copy_from(3)
    logits = network.logits(network.forward(CPU.array([tokens[3:6]]), plain))
    np.testing.assert_allclose(logits.numpy()[0], expected[3:6], rtol=0, atol=1e-4)


@pytest.mark.parametrize(("name", "most"), [("qwen3", 7), ("qwen3_5", 7), ("qwen3_next", 10)])
def test_dispatches_of_each_layer(dev, name, most):
    network, counts = load_network(checkpoints.tiny(name), device=dev).network, []
    step = new_pass(network, tap=lambda *_: counts.append(dev.counters.dispatches))
    tokens = dev.array([[5]])
    counts.append(dev.counters.dispatches + 1)  # for the embedding
    x = network.forward(tokens, step)
    assert 4 <= np.diff(counts).min() <= np.diff(counts).max() <= most
    assert x.storage == ("private" if dev.kind == "cuda" else "shared")


def test_bytes_of_the_weights_and_of_a_token():
    network = random_network(WIDE | {"num_experts": 8}, format="Q8_0")
    unread = 320 * 256 + 2 * 6 * 3 * 256 * 256  # the table, and 6 of 8 experts in two layers
    assert network.nbytes - network.token_bytes == unread * 34 // 32


@pytest.mark.parametrize("format", FORMATS)
def test_random_weights_keep_activations_of_order_one(format):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "layer_types": None}
    config = CONFIGS["qwen3_5"] | sizes | {"num_hidden_layers": 24, "linear_num_value_heads": 8}
    network = random_network(config, format=format)
    logits = network.logits(network.forward(CPU.array([[5, 6, 7]]), new_pass(network))).numpy()
    assert 0.7 < logits.std() < 1.4
    assert abs(np.corrcoef(logits[0])[0, 1]) < 0.9


def test_random_weights_follow_their_seed():
    first, again, other = (
        random_network(CONFIGS["llama"], seed=seed).table.dequantize() for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_a_model_too_large_for_the_device_is_refused_with_both_sizes():
    config = CONFIGS["llama"] | {"hidden_size": 2**17, "intermediate_size": 2**17}
    with pytest.raises(metalrt.AllocationError, match=r"take 92\d\.\d+ GB, and .* has .* GB"):
        random_network(config | {"num_hidden_layers": 32})
