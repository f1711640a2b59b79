"""The CUDA back end over a stub of the driver: what it does about old or broken machines."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from bridge.build import ROOT
from tests.support.processes import run_code

pytestmark = pytest.mark.linux


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    names = re.findall(r"X\((\w+), (\w*),", (ROOT / "bridge/cuda/driver.h").read_text())
    rest = "".join(f"__attribute__((weak)) int cu{a}{b}() {{ return 0; }}\n" for a, b in names)
    stub = Path(__file__).with_name("driver_stub.c")
    command = ["gcc", "-shared", "-fPIC", stub, "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=rest, text=True, check=True)

    def run(code, driver=13000, card=90):
        settings = {"LD_LIBRARY_PATH": folder, "STUB_DRIVER": driver, "STUB_CARD": card}
        settings |= {"METALRT_DEVICE": "", "METALRT_CACHE_DIR": folder, "PYTHONUNBUFFERED": 1}
        return run_code(code, os.environ | {name: str(value) for name, value in settings.items()})

    return run


_OPEN = """
print(metalrt.device().kind)
try: metalrt.device("cuda")
except metalrt.NoDeviceError as error: print(error)
"""


def test_an_old_driver_or_card_leaves_the_cpu_as_the_default(run):
    assert re.fullmatch(r"cpu\n.*580 or later.* CUDA 12\.8\n", run(_OPEN, driver=12080))
    assert re.fullmatch(r"started\ncpu\n.*sm_75 to .* the card is sm_70\n", run(_OPEN, card=70))
    assert run(_OPEN, card=75) == "started\ncuda\n"


def test_without_nvrtc_the_driver_is_not_started(run):
    code = "from metalrt._shading.cuda import nvrtc; nvrtc._LIBRARY = 'libabsent.so'"
    assert re.fullmatch(r"cpu\n.*metalrt\[cuda\]'\n", run(code + _OPEN))


def test_a_fault_on_the_card_is_no_compile_error(run):
    code = """
    try: metalrt.device().compile("kernel void k() {}").pipeline("k")
    except metalrt.ExecutionError as error: print(error)
    """
    assert "CUDA error 700" in run(code)


def test_an_export_waits_for_the_producer_of_an_import(run):
    code = """
    import ctypes
    class Producer:
        def __dlpack_device__(self):
            return 2, 0
        def __dlpack__(self, **options):
            capsule = np.zeros(4, np.float32).__dlpack__()
            pointer = ctypes.pythonapi.PyCapsule_GetPointer
            pointer.restype = ctypes.c_void_p
            ctypes.c_int.from_address(pointer(ctypes.py_object(capsule), b"dltensor") + 8).value = 2
            return capsule
    dev = metalrt.device()
    dev.wrap(Producer()).__dlpack__()
    print(dev.counters.waits)
    """
    assert run(code) == "started\nevent\n1\n"


def test_a_device_gives_up_the_context_when_it_is_dropped_but_not_at_exit(run, monkeypatch):
    monkeypatch.setenv("STUB_TELLS_RELEASES", "1")
    code = "import atexit, gc; dev = metalrt.Device('cuda')\n"
    assert run(code + "del dev; gc.collect()") == "started\nreleased\n"
    assert run(code) == "started\n"
    assert run(code + "atexit.unregister(metalrt._device._keep_cuda_open)") == "started\nreleased\n"
