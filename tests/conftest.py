"""Nothing here imports metalrt at the top, since the stand-in Metal has to be loaded first."""

import os
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

from tests.metal import standin
from tests.support.instruction_sets import CPU_LABELS

LABELS = (*CPU_LABELS, *["metal"] * (standin.IN_USE or sys.platform == "darwin"), "cuda")
_DEVICE_FIXTURES = ("dev", "gpu", "cuda", "place", "hardware")


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="append",
        choices=(*LABELS, "cpus"),
        help="run only the tests that take this device (may be repeated); cpus is every cpu",
    )
    parser.addoption("--sanitised", action="store_true", help="fail unless the build has ASan")


def _check_sanitised():
    import metalrt  # noqa: F401

    mapped = {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    ours = [path for path in mapped if "/metalrt/lib/" in path or "/metalrt/_core/" in path]
    plain = [path for path in ours if b"__asan_init" not in Path(path).read_bytes()]
    if plain or not any(path.endswith("libmetalrt.so") for path in ours):
        raise pytest.UsageError(f"--sanitised: these were built without ASan: {plain}")


def _labels(config):
    chosen = config.getoption("device") or LABELS
    return [x for x in LABELS if x in chosen or (x in CPU_LABELS and "cpus" in chosen)]


def pytest_configure(config):
    config.addinivalue_line("markers", "standin: needs the stand-in Metal; only on Debian")
    config.addinivalue_line("markers", "linux: needs Debian's tools; collected only there")
    config.addinivalue_line("markers", "slow: starts first, so that no worker ends long after")
    # Tests name the device that they want, and the default is the same on every machine.
    os.environ["METALRT_DEVICE"] = "cpu"
    if standin.IN_USE and "metal" in _labels(config):
        standin.load()
    if config.getoption("sanitised"):
        _check_sanitised()


def pytest_generate_tests(metafunc):
    labels = _labels(metafunc.config)
    if "dev" in metafunc.fixturenames:
        metafunc.parametrize("dev", labels, indirect=True)
    if "gpu" in metafunc.fixturenames:
        metafunc.parametrize("gpu", [x for x in labels if "cpu" not in x], indirect=True)
    if "cuda" in metafunc.fixturenames:
        metafunc.parametrize("cuda", [x for x in labels if x == "cuda"], indirect=True)
    if "hardware" in metafunc.fixturenames:
        real = "cpu", "cuda", *["metal"] * (not standin.IN_USE)
        metafunc.parametrize("hardware", [x for x in labels if x in real], indirect=True)


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: not _marked(item, "slow"))
    if not standin.IN_USE:
        items[:] = [item for item in items if not _marked(item, "standin", "linux")]
    if config.getoption("device"):
        wanted = set(_labels(config))
        items[:] = [item for item in items if wanted & _devices_of(item)]


def _marked(item, *names):
    return any(item.get_closest_marker(name) for name in names)


def _devices_of(item):
    if _marked(item, "standin"):
        return {"metal"}
    params = getattr(getattr(item, "callspec", None), "params", {})
    return {params[name] for name in _DEVICE_FIXTURES if name in params} & set(LABELS)


@pytest.fixture(autouse=True)
def _metal_rules_are_kept():
    if not standin.loaded():
        yield
        return
    before = standin.leaks()
    yield
    violations = standin.take_violations()
    violations += [
        f"leaked {count} of {name}" for name, count in (standin.leaks() - before).items()
    ]
    if violations:
        pytest.fail("\n".join(["Metal's rules were broken:", *violations]), pytrace=False)


def _device(request):
    from tests.support import devices

    device = devices.open_device(request.param)
    yield device
    device.synchronize()


dev = pytest.fixture(_device, name="dev")
gpu = pytest.fixture(_device, name="gpu")
cuda = pytest.fixture(_device, name="cuda")
hardware = pytest.fixture(_device, name="hardware")  # one CPU, and each GPU that is not simulated


@pytest.fixture
def put(dev):
    """Copies arrays to `dev`, and checks their guard zones when the test ends."""
    from tests.support.arrays import Guarded

    guarded = Guarded(dev)
    yield guarded
    guarded.check()


@pytest.fixture
def rng(request):
    return np.random.default_rng(zlib.crc32(request.node.originalname.encode()))
