"""The MPS host, on CPU tensors, with torch.mps.compile_shader replaced by the simulator."""

import numpy as np
import pytest

import metalrt
from metalrt import ops
from metalrt._cases import framework_cases, measure
from tests.shaders.simulator import Library
from tests.support.tensors import to_array, to_tensor

pytestmark = pytest.mark.linux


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
    from metalrt.integrations._torch import mps as _mps
    from metalrt.integrations._torch import native as _torch

    def make():
        host = _mps.MpsHost(torch.device("cpu"), 32)
        monkeypatch.setattr(_torch, "_host_on", lambda place: host)
        return host

    monkeypatch.setattr(torch.mps, "compile_shader", SimulatedShaders)
    return make


@pytest.fixture
def host(make_host):
    return make_host()


@pytest.mark.parametrize("case", list(framework_cases()), ids=str)
def test_every_case_matches_the_reference(host, case):
    assert measure(case, lambda array: to_tensor(array, "cpu"), to_array) <= case.tolerance
    assert host._functions


def test_views_are_read_and_written_in_place(host, torch):
    scores = torch.arange(40.0).reshape(2, 20)[:, 3:12]
    wide = torch.full((2, 5), -7, dtype=torch.int32)
    ops.topk(scores, 2, out=(torch.empty(2, 2), wide[:, 1:3]))
    assert wide.tolist() == [[-7, 8, 7, -7, -7]] * 2


def test_a_long_list_arrives_without_a_copy_from_the_host(host):
    values = np.arange(-5, 1000, dtype=np.int32)
    assert np.array_equal(host.upload(values).numpy(), values)


def test_overlap_follows_the_buffer_and_not_data_ptr(host, torch):
    """On MPS, data_ptr() counts from the MTLBuffer object, and such objects lie close together."""
    first, second = torch.zeros(4), torch.zeros(4)
    assert abs(host.describe(first)[0] - host.describe(second)[0]) >= 2**40
    assert host.describe(first[3:])[0] - host.describe(first)[0] == 12
    with pytest.raises(ValueError, match="overlap"):
        ops.topk(first, 2, out=(first[:2], torch.empty(2, dtype=torch.int32)))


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
        ops.topk(torch.ones(1, 4), 2)
