"""The ops on PyTorch's CPU and CUDA tensors."""

import functools

import numpy as np
import pytest

from metalrt import Batch, Device, ops, reference
from metalrt._cases import measure
from metalrt._core.host import host_of
from metalrt._op import OPS
from tests.support.arrays import assert_close, framework_cases
from tests.support.tensors import to_array, to_tensor


@pytest.fixture
def gates(torch, place):
    generator = torch.Generator().manual_seed(0)
    shapes = ((3, 8), (3, 8), (8,), (8,))
    return [torch.randn(shape, generator=generator).to(place) for shape in shapes]


def assert_gates(results, inputs):
    expected = reference.gdn_gating(*map(to_array, inputs))
    for result, wanted in zip(results, expected, strict=True):
        assert_close(to_array(result), wanted, 1e-5)


@functools.cache
def cases():
    return tuple(framework_cases())


@pytest.mark.parametrize("op", [name for name, op in OPS.items() if op.frameworks])
def test_every_op_agrees_with_its_reference(place, op):
    chosen = [case for case in cases() if case.op == op]
    assert chosen
    for case in chosen:
        error = measure(case, lambda array: to_tensor(array, place), to_array)
        assert error <= case.tolerance, str(case)


def test_results_are_tensors_on_the_same_device(torch, gates):
    results = ops.gdn_gating(*gates)
    assert [(type(r), r.device) for r in results] == [(torch.Tensor, gates[0].device)] * 2
    assert_gates(results, gates)


def test_views_are_read_and_written_in_place(torch, place, gates):
    gates[0] = gates[0].T.contiguous().T
    gates[1] = gates[1][:1].expand(3, 8)
    wide = torch.zeros(3, 20, device=place)
    out = wide[:, 1:9], wide[:, 10:18]
    results = ops.gdn_gating(*gates, out=out)
    assert results[0] is out[0]
    assert_gates(out, gates)
    assert not wide[:, [0, 9, 18, 19]].any()


def test_ordinary_tensors_are_read_without_python(gates, monkeypatch):
    monkeypatch.setattr(host_of(gates[0]), "describe", None)
    assert_gates(ops.gdn_gating(*gates), gates)


def test_cpu_tensors_mix_with_numpy_arrays(torch):
    inputs, out = [torch.ones(8)] * 4, (np.zeros(8, np.float32), torch.zeros(8))
    ops.gdn_gating(*inputs, out=out)
    assert_gates((torch.from_numpy(out[0]), out[1]), inputs)
    assert out[1]._version > 0


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_an_op_inside_torch_compile(torch, gates):
    def doubled(a, *rest):
        return ops.gdn_gating(2 * a, *rest)

    assert_gates(torch.compile(doubled, backend="eager")(*gates), [2 * gates[0], *gates[1:]])


def test_overlapping_tensors_are_refused(torch, gates):
    with pytest.raises(ValueError, match="overlap"):
        ops.gdn_gating(*gates, out=(gates[0], torch.empty_like(gates[0])))


def test_a_gradient_is_refused_only_in_grad_mode(torch, gates):
    gates[2] = torch.nn.Parameter(gates[2])
    with pytest.raises(ValueError, match="gdn_gating: a_log must not require grad"):
        ops.gdn_gating(*gates)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_gates(ops.gdn_gating(*gates, out=ops.gdn_gating(*gates)), gates)


def test_autograd_notices_a_tensor_that_was_overwritten(torch, gates):
    out = ops.gdn_gating(*gates)
    loss = (torch.ones_like(out[0], requires_grad=True) * out[0]).sum()
    ops.gdn_gating(*gates, out=out)
    assert gates[0]._version == 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_tensors_without_plain_memory_are_refused(torch, gates):
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *args, **kwargs):
            raise AssertionError

    a, b, *rest = gates
    freed = b.clone()
    freed.untyped_storage().resize_(0)
    mistakes = {
        "float64": b.double(),
        "complex": b.cfloat().conj(),
        "negated": torch._neg_view(b),
        "dense": b.to_sparse(),
        "meta": b.to("meta"),
        "storage is empty": freed,
        "__torch_dispatch__": torch.Tensor._make_wrapper_subclass(Wrapper, b.shape),
        "Size": b.shape,
        "dense tensor": torch.nested.nested_tensor([b, b]),
        "at most 8 axes": b.reshape(*b.shape, *[1] * 7),
    }
    for message, tensor in mistakes.items():
        with pytest.raises((TypeError, ValueError), match=f"gdn_gating: b must.*{message}"):
            ops.gdn_gating(a, tensor, *rest)
    with pytest.raises(ValueError, match="gdn_gating: a must be on the CPU, CUDA or MPS"):
        ops.gdn_gating(a.to("meta"), b, *rest)


def test_a_subclass_with_plain_memory_is_taken(torch, gates):
    class Tagged(torch.Tensor):
        pass

    assert_gates(ops.gdn_gating(gates[0].as_subclass(Tagged), *gates[1:]), gates)


@pytest.mark.parametrize("rows", [1, 255, 256, 600])
def test_lists_of_any_length_reach_the_device(torch, place, rng, rows):
    lengths = rng.integers(1, 50, rows).tolist()
    scores = torch.arange(50.0, device=place).expand(rows, 50)
    assert (ops.topk(scores, 1, lengths=lengths)[1][:, 0] + 1).tolist() == lengths


def test_devices_are_not_mixed(cuda, torch):
    here, there = torch.zeros(8), torch.zeros(8, device="cuda")
    for first, second in ((here, there), (there, here), (there, np.zeros(8, np.float32))):
        with pytest.raises(ValueError, match="b must be on the device of the first argument"):
            ops.gdn_gating(first, second, first, first)


def test_work_is_ordered_on_a_side_stream(cuda, torch):
    inputs = [torch.zeros(8, device="cuda") for _ in range(4)]
    ops.gdn_gating(*inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        inputs[0].fill_(3)
        results = [result.cpu() for result in ops.gdn_gating(*inputs)]
    assert_gates(results, inputs)


def test_a_torch_graph_replays_ops_that_were_first_called_in_it(cuda, torch, monkeypatch):
    """No kernel has been loaded, and the calls need scratch and a list."""
    monkeypatch.setattr(host_of(torch.zeros(1, device="cuda")), "device", Device("cuda"))
    x, weight = torch.zeros(2, 3, 37, device="cuda"), torch.randn(37, 4, device="cuda")
    state, scores = torch.zeros(3, 37, 3, device="cuda"), torch.zeros(2, 70001, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = ops.causal_conv1d(x, weight, state, batch=Batch(slots=[2, 0]))
        _, indices = ops.topk(scores, 5)
    history = to_array(state)
    for _ in range(3):
        x.normal_(), scores.normal_()
        graph.replay()
        batch = Batch(slots=[2, 0])
        expected = reference.causal_conv1d(to_array(x), to_array(weight), history, batch=batch)
        assert_close(to_array(y), expected, 1e-5)
        assert indices.tolist() == scores.topk(5).indices.tolist()
