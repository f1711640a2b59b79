import zlib

import numpy as np
import pytest

from tests.support import devices
from tests.support.arrays import Guarded


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="append",
        choices=devices.LABELS,
        help="run only the tests that take this device (may be repeated)",
    )


def _labels(config):
    return config.getoption("device") or devices.LABELS


def pytest_generate_tests(metafunc):
    labels = _labels(metafunc.config)
    if "dev" in metafunc.fixturenames:
        metafunc.parametrize("dev", labels, indirect=True)
    if "gpu" in metafunc.fixturenames:
        metafunc.parametrize("gpu", [x for x in labels if "cpu" not in x], indirect=True)
    if "cuda" in metafunc.fixturenames:
        metafunc.parametrize("cuda", [x for x in labels if x == "cuda"], indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("device"):
        wanted = set(_labels(config))
        items[:] = [item for item in items if wanted & _devices_of(item)]


def _devices_of(item):
    params = getattr(getattr(item, "callspec", None), "params", {})
    return {params[name] for name in ("dev", "gpu", "cuda") if name in params} & set(devices.LABELS)


def _device(request):
    device = devices.open_device(request.param)
    yield device
    device.synchronize()


dev = pytest.fixture(_device, name="dev")
gpu = pytest.fixture(_device, name="gpu")
cuda = pytest.fixture(_device, name="cuda")


@pytest.fixture
def put(dev):
    """Copies arrays to `dev`, and checks their guard zones when the test ends."""
    guarded = Guarded(dev)
    yield guarded
    guarded.check()


@pytest.fixture
def rng(request):
    return np.random.default_rng(zlib.crc32(request.node.originalname.encode()))
