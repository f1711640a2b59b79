"""Graphs and Buffers that keep a framework's memory, and copies of its arrays."""

import numpy as np
import pytest

import metalrt
from metalrt import ops


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.fixture
def cpu():
    return metalrt.device("cpu")


MOVES = {
    "half": lambda layer: layer.half(),
    "resize": lambda layer: layer.weight.resize_(1 << 20),
    "free": lambda layer: layer.weight.untyped_storage().resize_(0),
    "share": lambda layer: layer.share_memory(),
}


@pytest.mark.parametrize("move", MOVES)
def test_memory_that_has_moved_is_never_read(torch, cpu, move):
    layer = torch.nn.Linear(8, 4).requires_grad_(False)
    best, wrapped = layer.weight.argmax(1).tolist(), cpu.wrap(layer.weight)
    with cpu.capture() as direct:
        _, indices = ops.topk(layer.weight, 1)
    with cpu.capture() as through_buffer:
        _, same = ops.topk(wrapped[1:], 1)
    direct.replay()
    assert indices[:, 0].tolist() == best
    MOVES[move](layer)
    uses = [direct.replay, direct.profile]
    if move == "half":  # the Buffer keeps the old memory, as a view does
        through_buffer.replay()
        assert same[:, 0].tolist() == best[1:]
    else:
        uses += [through_buffer.replay, wrapped.numpy, wrapped.copy, wrapped.__dlpack__]
    for use in uses:
        with pytest.raises(ValueError, match="memory has moved"):
            use()


@pytest.mark.parametrize("wrap", [False, True])
def test_autograd_notices_what_a_replay_writes(torch, cpu, wrap):
    scores, values = torch.arange(4.0), torch.zeros(2)
    with cpu.capture() as graph:
        ops.topk(scores, 2, out=(cpu.wrap(values) if wrap else values, None))
    weight = torch.ones(1, requires_grad=True)
    read, written = (weight * scores).sum(), (weight * values).sum()
    graph.replay()
    read.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        written.backward()


def test_an_inference_tensor_is_written(torch, cpu):
    with torch.inference_mode():
        tensor = torch.zeros(2)
    cpu.wrap(tensor)[1] = 3
    assert tensor.tolist() == [0, 3]


def test_a_lazily_negated_tensor_is_copied_and_not_wrapped(torch, cpu):
    negated = torch.tensor([1 + 2j]).conj().imag
    assert cpu.array(negated) == -2
    with pytest.raises(ValueError, match="lazily negated"):
        cpu.wrap(negated)


def test_bfloat16_is_copied_from_torch_and_mlx(torch, cpu):
    import mlx.core as mx

    rows = [[1.5, -2.0], [3.0, 2.0**100]]
    tensor = torch.tensor(rows, dtype=torch.bfloat16, requires_grad=True)
    for data in (tensor.T, mx.array(rows, mx.bfloat16).T):
        copy, target = cpu.array(data), cpu.zeros((2, 2))
        target.copy_from(data)
        assert copy.dtype.name == "bfloat16"
        assert copy.tolist() == target.tolist() == np.transpose(rows).tolist()
        assert cpu.array(data[0, 0]) == 1.5


@pytest.mark.parametrize("kept", [0, 4, 2 * 4096 - 4])
@pytest.mark.parametrize("index", [1, slice(None), (slice(None), -1)], ids=["row", "all", "column"])
def test_a_tensor_that_reaches_past_its_storage_is_refused(torch, cpu, kept, index):
    base, target = torch.zeros(2, 1024), cpu.zeros((2, 1024))[index]
    view, whole = base[index], torch.zeros(2, 1024)[index]
    base.untyped_storage().resize_(kept)

    def captured():
        with cpu.capture():
            ops.topk(view, 1)

    uses = [captured, lambda: cpu.wrap(view), lambda: cpu.array(view)]
    uses += [lambda: target.copy_from(view), lambda: ops.Weight.from_array(base)]
    uses += [lambda: ops.topk(view, 1), lambda: ops.topk(whole, whole.shape[-1], out=(view, None))]
    for use in uses:
        with pytest.raises(ValueError, match="must have memory, got a tensor whose storage"):
            use()
