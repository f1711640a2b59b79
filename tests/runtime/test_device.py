import inspect
import os
import shutil

import pytest

import metalrt
from metalrt._core.graph import Ticket
from tests.support import devices
from tests.support.instruction_sets import SETS
from tests.support.processes import run_code, run_python


def test_devices_are_listed_best_first():
    kinds = [found.kind for found in metalrt.devices()]
    assert kinds == [kind for kind in ("metal", "cuda", "cpu") if kind in kinds]
    assert metalrt.devices()[-1] is metalrt.device("cpu")


def test_the_default_is_the_best_unless_the_environment_says(monkeypatch):
    assert metalrt.device().kind == "cpu"
    monkeypatch.delenv("METALRT_DEVICE")
    assert metalrt.device() is metalrt.devices()[0]
    monkeypatch.setenv("METALRT_DEVICE", "abacus")
    with pytest.raises(ValueError, match="one of metal, cuda, cpu, got 'abacus'"):
        metalrt.device()


def test_the_cpu_takes_its_best_instruction_set_unless_told():
    assert metalrt.device("cpu").architecture == SETS[0]
    for name in SETS:
        assert devices.open_device(f"cpu-{name}").architecture == name


@pytest.mark.linux
def test_a_missing_device_says_so():
    code = "try: metalrt.device('metal')\nexcept metalrt.NoDeviceError as error: print(error)"
    assert "no metal device" in run_code(code, os.environ)


def test_the_cpu_compiles_no_shaders():
    with pytest.raises(metalrt.CompileError, match="need a GPU"):
        metalrt.device("cpu").compile("kernel void k() {}")


def test_importing_opens_no_device_and_no_extra():
    run_code("""
        import sys
        assert not metalrt._device._alive
        heavy = {"ml_dtypes", "torch", "mlx", "transformers", "metalrt.reference"}
        assert not heavy & set(sys.modules), heavy & set(sys.modules)
        ops.topk(np.zeros(4, np.float32), 1)
        assert "ml_dtypes" not in sys.modules
        assert metalrt.reference.topk(np.arange(4.0), 1)[1] == 3
    """)


def test_the_unbuilt_source_says_what_to_run(tmp_path, monkeypatch):
    unbuilt = shutil.ignore_patterns("*.so", "lib", "shaders", "ops", "models", "__pycache__")
    shutil.copytree(metalrt.__path__[0], tmp_path / "metalrt", ignore=unbuilt)
    monkeypatch.chdir(tmp_path)
    last_line = run_python("-S", "-c", "import metalrt", status=1).splitlines()[-1]
    assert last_line.startswith("ImportError: ") and "`pip install -e .`" in last_line


@pytest.mark.parametrize("kind", [metalrt.Buffer, metalrt.Encoder, metalrt.Graph, Ticket])
def test_the_reference_can_read_the_signatures_of_cython_methods(kind):
    methods = [x for name, x in vars(kind).items() if callable(x) and not name.startswith("_")]
    assert methods and all("self" in inspect.signature(x).parameters for x in methods)


def test_free_memory_leaves_out_buffers_that_nothing_has_touched(dev):
    untouched = dev.empty(64 << 20, "uint8", storage="local")
    assert 0 < dev._free_bytes() <= dev._context.facts()["memory_bytes"] - untouched.nbytes


def test_work_that_is_compiled_ahead_does_not_run(gpu):
    dev, calls = metalrt.Device(gpu.kind), []
    x = dev.zeros(4)
    for _ in range(2):
        dev._compile_ahead("key", lambda: calls.append(x.copy_from(1)))
    assert (len(calls), len(dev._registry), x.tolist()) == (1, 1, [0] * 4)
