"""The stand-in's headers say what Apple's do, so that the bridge compiles against both."""

import shutil
import subprocess

import pytest

from bridge.build import ROOT
from tests.metal import descriptions
from tests.metal.standin import toolchain

pytestmark = pytest.mark.standin
INCLUDE = toolchain.FOLDER / "include"


@pytest.fixture(scope="module")
def apple():
    interface = descriptions.read_metal_cpp()
    interface.values = descriptions.read_pyobjc_values()
    return interface


def test_every_declaration_is_apples(apple):
    ours = descriptions.read_standin(INCLUDE)
    assert len(ours.methods) > 60 and len(ours.values) > 20 and len(ours.functions) == 2
    assert descriptions.differences(ours, apple) == []


@pytest.mark.parametrize(
    ("right", "wrong", "named"),
    [
        pytest.param("memoryBarrierWithScope", "memoryBarrierForScope", "ForScope", id="selector"),
        pytest.param("Concurrent = 1", "Concurrent = 2", "MTLDispatchTypeConcurrent", id="value"),
        pytest.param("NSInteger, MTLGPUFamily", "NSUInteger, MTLGPUFamily", "Family", id="enum"),
        pytest.param("double GPUEndTime", "float GPUEndTime", "GPUEndTime", id="result"),
        pytest.param("offset:(NSUInteger)", "offset:(uint32_t)", "setBuffer", id="argument"),
        pytest.param("- (void)endEncoding;", "- (void)commit;", "MTLCommandEncoder", id="owner"),
        pytest.param("MTLFence <NSObject>", "MTLFence <MTLResource>", "MTLFence", id="base"),
        pytest.param("MTLCopyAllDevices", "MTLCopyDevices", "MTLCopyDevices", id="function"),
    ],
)
def test_a_planted_mistake_is_found(apple, tmp_path, right, wrong, named):
    include = shutil.copytree(INCLUDE, tmp_path / "include")
    header = include / "Metal" / "Metal.h"
    header.write_text(header.read_text().replace(right, wrong))
    (difference,) = descriptions.differences(descriptions.read_standin(include), apple)
    assert named in difference


def test_the_bridge_compiles_without_what_macos_15_added():
    units = toolchain.bridge_units()
    command = [toolchain.CLANG, *units[0].flags, "-D__MAC_OS_X_VERSION_MAX_ALLOWED=140000"]
    command += ["-fsyntax-only", *(unit.source for unit in units)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
