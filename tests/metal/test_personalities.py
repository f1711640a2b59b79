"""Every Mac that the stand-in plays gives the right result or a clear exception."""

import ctypes

import numpy as np
import pytest

import metalrt
from metalrt._cases import all_cases, measure
from tests.metal import standin
from tests.metal.kernel import SOURCE, increment
from tests.shaders.simulator.instantiations import METAL_TARGETS, planned

pytestmark = pytest.mark.standin


def works(dev, threads=32):
    return (increment(dev, dev.zeros(threads, "int32")).numpy() == 1).all()


@pytest.fixture
def fresh():
    return metalrt.Device("metal")


def wrong_cases(dev, cases):
    return [str(case) for case in cases if not measure(case, dev.array, np.array) <= case.tolerance]


def test_macos_14_runs_every_op_without_the_newer_calls():
    one_per_op = {case.op: case for case in all_cases()}.values()
    with standin.playing(macos=14):
        resident = standin.counters()["resident_bytes"]
        dev = metalrt.Device("metal")
        assert wrong_cases(dev, one_per_op) == []
        assert standin.counters()["resident_bytes"] <= resident


def test_every_kernel_fits_a_pipeline_of_832_threads():
    with standin.playing(max_threads=832):
        assert wrong_cases(metalrt.Device("metal"), all_cases()) == []


def test_a_group_over_the_pipelines_limit_is_refused_and_not_dropped(fresh):
    with standin.playing(max_threads=832):
        assert works(fresh, 832)
        with pytest.raises(ValueError, match="1 to 832 per group"):
            works(fresh, 864)


def test_a_built_in_kernel_over_the_limit_is_named(fresh):
    with standin.playing(max_threads=32), pytest.raises(metalrt.CompileError, match="strided_copy"):
        fresh.zeros(4, storage="private")


def test_a_virtual_machines_gpu_uses_matrices():
    with standin.playing(family=5, paravirtual=True):
        dev = metalrt.Device("metal")
        with_matrices, without = METAL_TARGETS
        assert dev._registry.target == with_matrices
        case = next(c for c in all_cases() if planned(c, with_matrices) != planned(c, without))
        assert wrong_cases(dev, [case]) == []


@pytest.mark.parametrize(("listed", "planned_for"), [(10, 10), (80, 80), (0, 32), (-1, 32)])
def test_plans_are_for_the_cores_that_the_registry_lists(listed, planned_for):
    with standin.playing(cores=listed):
        assert metalrt.Device("metal")._registry.target.cores == planned_for


@pytest.mark.parametrize(("given", "kept"), [(None, b"1"), ("0", b"0")])
def test_the_watchdog_is_relaxed_unless_the_user_has_chosen(monkeypatch, given, kept):
    name, getenv = "AGX_RELAX_CDM_CTXSTORE_TIMEOUT", ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    monkeypatch.setenv(name, given or "")
    if given is None:
        monkeypatch.delenv(name)
    metalrt.Device("metal")
    assert getenv(name.encode()) == kept


def test_the_residency_set_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("METALRT_RESIDENCY", "0")
    before = standin.counters()["resident_bytes"]
    dev = metalrt.Device("metal")
    weights = dev.empty(1 << 20)
    assert works(dev) and standin.counters()["resident_bytes"] < before + weights.nbytes


def test_each_lack_of_memory_says_how_to_raise_the_limit():
    with standin.playing(working_set=8 << 20):
        dev = metalrt.Device("metal")
    with pytest.raises(metalrt.AllocationError) as refusal:
        dev.empty(9 << 20, "uint8")
    with standin.playing(fail_command_buffers=3), pytest.raises(metalrt.ExecutionError) as failure:
        works(dev)
    assert "iogpu.wired_limit_mb" in dev._memory_advice
    assert all(str(error.value).endswith(dev._memory_advice) for error in (refusal, failure))


def test_free_memory_is_what_the_working_set_has_left():
    with standin.playing(working_set=64 << 20):
        dev = metalrt.Device("metal")
    facts = dev._context.facts()
    assert (facts["memory_bytes"], facts["max_buffer_bytes"]) == (64 << 20, 8 << 30)
    dev.empty(4 << 20, "uint8")  # the pool keeps it, and would give it up
    weights = dev.empty(24 << 20, "uint8")
    assert dev._free_bytes() == (64 << 20) - weights.nbytes
    dev.empty(dev._free_bytes(), "uint8")


def test_a_gpu_without_bfloat_or_matrices_runs_every_case_with_contraction(monkeypatch):
    """Its kernels are built apart anyway, so they also show that fused arithmetic does no harm."""
    monkeypatch.setenv("METALRT_SIMULATOR_CONTRACT", "1")
    with standin.playing(family=5):
        dev = metalrt.Device("metal")
        assert dev.architecture == "apple5"
        assert wrong_cases(dev, all_cases()) == []
        with pytest.raises(metalrt.CompileError, match="bfloat"):
            dev.compile(SOURCE.replace("int *", "bfloat *")).pipeline("increment")


@pytest.mark.parametrize("hidden", ["default_device", "listed_device"])
def test_the_gpu_is_found_either_way(hidden):
    with standin.playing(**{hidden: False}):
        assert works(metalrt.Device("metal"))


def test_a_mac_without_a_gpu():
    with (
        standin.playing(default_device=False, listed_device=False),
        pytest.raises(metalrt.NoDeviceError, match="Metal has no GPU"),
    ):
        metalrt.Device("metal")


def test_a_gpu_with_other_simd_groups_is_refused(fresh):
    with standin.playing(simd_width=64), pytest.raises(metalrt.CompileError, match="CPU device"):
        works(fresh)


def test_a_failed_allocation_leaves_the_device_usable(fresh):
    with standin.playing(fail_allocations=True):
        with pytest.raises(metalrt.AllocationError, match="could not allocate"):
            fresh.empty(1 << 20)
        with pytest.raises(metalrt.AllocationError, match="opening the GPU"):
            metalrt.Device("metal")
    assert works(fresh)


def test_an_op_that_cannot_allocate_queues_nothing(fresh):
    x = fresh.zeros((1 << 12, 1 << 8))
    with standin.playing(fail_allocations=True), pytest.raises(metalrt.AllocationError):
        metalrt.ops.topk(x, 200)
    assert fresh.counters.dispatches == 0


def test_a_refused_shader_is_named_with_its_log_and_can_be_tried_again(fresh):
    with (
        standin.playing(refuse_shaders=True),
        pytest.raises(metalrt.CompileError, match=r"(?s)strided_copy.*program_source:1:1: error"),
    ):
        fresh.zeros(4, storage="private")
    assert not np.array(fresh.zeros(4, storage="private")).any()


def test_a_queue_that_gives_no_command_buffer(fresh):
    with (
        standin.playing(refuse_command_buffers=True),
        pytest.raises(metalrt.AllocationError, match="command buffer"),
    ):
        works(fresh)
    assert works(fresh)


def test_a_failed_command_buffer_is_raised_once_by_the_next_read(fresh):
    x = increment(fresh, fresh.zeros(32, "int32"))
    with standin.playing(fail_command_buffers=True):
        fresh.flush()
    y = increment(fresh, fresh.zeros(32, "int32"))
    with pytest.raises(metalrt.ExecutionError, match="GPU Hang Error"):
        y.numpy()
    assert not x.numpy().any() and y.numpy().all()
    assert works(fresh)


def test_a_failed_replay_and_a_failed_profile_are_raised(fresh):
    x = fresh.zeros(32, "int32")
    with fresh.capture() as graph:
        increment(fresh, x)
    with standin.playing(fail_command_buffers=True):
        graph.replay()
        with pytest.raises(metalrt.ExecutionError, match="GPU Hang Error"):
            fresh.synchronize()
        with pytest.raises(metalrt.ExecutionError, match="GPU Hang Error"):
            graph.profile()
    graph.replay()
    assert (x.numpy() == 1).all()
