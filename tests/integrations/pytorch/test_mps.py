"""The MPS host: on a Mac for real, and on Linux on CPU tensors, with simulated shaders."""

import sys

import numpy as np
import pytest

import metalrt
from metalrt import ops
from metalrt._cases import measure
from tests.integrations.pytorch import models
from tests.shaders.simulator import Library
from tests.support.arrays import framework_cases
from tests.support.plans import plan_of
from tests.support.tensors import to_array, to_tensor

ON_A_MAC = sys.platform == "darwin"

pytestmark = [] if ON_A_MAC else pytest.mark.linux


class SimulatedShaders:
    """What compile_shader returns. It binds and dispatches as torch/csrc/mps/Module.cpp does."""

    def __init__(self, source):
        assert source.isascii()
        self._library = Library(source)

    def __getattr__(self, name):
        def launch(*args, threads, group_size):
            assert len(threads) == len(group_size) <= 3
            assert not np.remainder(threads, group_size).any()
            buffers = [self._bound(argument) for argument in args]
            groups = np.floor_divide(threads, group_size)
            self._library.run(name, buffers, groups, group_size, reverse=True)

        return launch

    @staticmethod
    def _bound(argument):
        if isinstance(argument, list | tuple):
            assert 0 < len(argument) * 8 <= 4096
            assert all(type(item) is int for item in argument)
            return np.array(argument, np.int64)
        storage = argument.untyped_storage()
        assert storage.nbytes(), "an empty tensor has no MTLBuffer"
        low = storage.data_ptr()
        return low + argument.storage_offset() * argument.itemsize, low, low + storage.nbytes()


@pytest.fixture
def make_host(torch, monkeypatch):
    from metalrt.integrations._torch import mps, native

    def make():
        host = mps.MpsHost(torch.device("mps", 0) if ON_A_MAC else torch.device("cpu"))
        monkeypatch.setitem(native._hosts, host.place, host)
        return host

    if not ON_A_MAC:
        monkeypatch.setattr(torch.mps, "compile_shader", SimulatedShaders)
        monkeypatch.setattr(torch.backends.mps, "get_core_count", lambda: 32)
    elif not torch.backends.mps.is_available():
        pytest.skip("needs a real GPU")
    return make


@pytest.fixture
def host(make_host):
    return make_host()


@pytest.mark.parametrize("case", list(framework_cases()), ids=str)
def test_every_case_matches_the_reference(host, case):
    assert measure(case, lambda array: to_tensor(array, host.place), to_array) <= case.tolerance
    assert host._functions


def test_a_virtual_machine_reports_no_cores(make_host, torch, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "get_core_count", lambda: 0)
    host = make_host()
    assert host.target.cores >= 1
    for case in framework_cases():
        args, kwargs = case.arguments(np.asarray)
        assert plan_of(host.target, getattr(ops, case.op), *args, **kwargs).dispatches


def test_a_patched_model_gives_the_stock_logits(host, torch, integration, inference):
    model = models.build(models.QWEN, host.place)
    tokens = torch.arange(1, 7, device=host.place)[None]
    stock = model(tokens).logits
    first = integration.patch(model)(tokens[:, :5])
    last = model(tokens[:, 5:], None, None, first.past_key_values)
    models.assert_close(torch.cat([first.logits, last.logits], 1), stock)
    assert host._functions


def test_views_are_read_and_written_in_place(host, torch):
    scores = torch.arange(40.0, device=host.place).reshape(2, 20)[:, 3:12]
    wide = torch.full((2, 5), -7, dtype=torch.int32, device=host.place)
    ops.topk(scores, 2, out=(scores.new_empty(2, 2), wide[:, 1:3]))
    assert wide.tolist() == [[-7, 8, 7, -7, -7]] * 2


def test_a_long_list_arrives_without_a_copy_from_the_host(host):
    values = np.arange(-5, 1000, dtype=np.int32)
    assert np.array_equal(host.upload(values).cpu(), values)


def test_overlap_follows_the_buffer_and_not_data_ptr(host, torch):
    """On MPS, data_ptr() counts from the MTLBuffer object, and such objects lie close together."""
    first, second = (torch.zeros(4, device=host.place) for _ in range(2))
    assert abs(host.describe(first)[0] - host.describe(second)[0]) >= 2**40
    assert host.describe(first[3:])[0] - host.describe(first)[0] == 12
    with pytest.raises(ValueError, match="overlap"):
        ops.topk(first, 2, out=(first[:2], first.new_empty(2, dtype=torch.int32)))


def test_fast_math_is_refused(make_host, monkeypatch):
    monkeypatch.setenv("PYTORCH_MPS_FAST_MATH", "0")
    make_host()
    monkeypatch.setenv("PYTORCH_MPS_FAST_MATH", "1")
    with pytest.raises(metalrt.MetalRTError, match="PYTORCH_MPS_FAST_MATH"):
        make_host()


def test_a_refused_shader_raises_with_its_log(host, torch, monkeypatch):
    def refuse(source):
        raise SyntaxError("program_source:1:1: error: refused")

    monkeypatch.setattr(torch.mps, "compile_shader", refuse)
    with pytest.raises(metalrt.CompileError, match=r"topk.*error: refused"):
        ops.topk(torch.ones(1, 4, device=host.place), 2)
