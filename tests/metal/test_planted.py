"""Mistakes planted in the real bridge, each of which the stand-in has to catch."""

import subprocess
import sys
from pathlib import Path

import pytest

from bridge.build import ROOT, compile_units
from tests.metal import standin
from tests.metal.standin import toolchain
from tests.runtime import c_api
from tests.support.processes import run_python

pytestmark = pytest.mark.standin

BARRIER = "[pass->native memoryBarrierWithScope:MTLBarrierScopeBuffers];"


def planted(folder, name, right, wrong):
    """The stand-in's library, with the first `right` in one file of the bridge replaced."""
    (unit,) = (u for u in toolchain.bridge_units() if Path(u.source).name == name)
    text = (ROOT / unit.source).read_text()
    assert right in text
    (folder / name).write_text(text.replace(right, wrong, 1))
    unit = unit._replace(source=str(folder / name), flags=(*unit.flags, "-Ibridge/metal", "-w"))
    others = [path for path in toolchain.objects() if Path(path).name != unit.object]
    changed = compile_units([toolchain.CLANG], [unit], folder)
    return toolchain.link(changed + others, folder / "planted.so")


@pytest.fixture(scope="module")
def api_test(tmp_path_factory):
    return c_api.build(c_api.API_TEST, tmp_path_factory.mktemp("planted") / "api_test")


def test_a_misspelt_selector_does_not_compile(tmp_path, capfd):
    with pytest.raises(subprocess.CalledProcessError):
        planted(tmp_path, "encoder.m", "waitForFence:", "waitOnFence:")
    assert "no known instance method for selector 'waitOnFence:'" in capfd.readouterr().err


MISTAKES = {
    "missing barrier": ("pass.m", BARRIER, ";", "holds(target, 100)"),
    "missing fence": ("encoder.m", "[state->pass.native updateFence:state->fence];", "", "fence"),
    "unordered submissions": ("encoder.m", "fence_updated = true", "fence_updated = false", "200)"),
    "missing wait": ("encoder.m", "[commands waitUntilCompleted];", "", "mrt_graph_time"),
    "leak": ("encoder.m", "state->fence = nil;", "", "leaked: Fence=1"),
    "over-release": (
        "encoder.m",
        "state->queue = nil;",
        "state->queue = nil; (void)(__bridge_transfer id)encoder->native;",
        "over-release of a dead Queue",
    ),
    "missing pool": ("pipeline.m", "@autoreleasepool", "", "with no pool"),
    "open encoder": ("encoder.m", "[state->pass.native endEncoding];", "", "without endEncoding"),
    "unreleased service": ("device.m", "IOObjectRelease(driver);", "", "Service=1"),
    "fast math": ("pipeline.m", "turn_off_fast_math(options);", "", "fast math is on"),
    "private contents": (
        "buffer.m",
        "shared ? [native contents] : NULL",
        "[native contents]",
        "has no",
    ),
    "part of a page": ("buffer.m", "past || buffer->size % page", "0", "whole pages"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_planted_mistake_fails_the_c_test(api_test, tmp_path, mistake):
    *change, symptom = MISTAKES[mistake]
    done = c_api.run(api_test, "metal", planted(tmp_path, *change))
    assert done.returncode != 0
    assert symptom in done.stderr


def test_a_selector_that_macos_14_lacks_fails_there(tmp_path):
    guard = "[options respondsToSelector:@selector(setMathFloatingPointFunctions:)]"
    library = planted(tmp_path, "pipeline.m", guard, "YES")
    script = "import metalrt; metalrt.device().zeros(4, storage='private')"
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=standin.environment(library, macos=14),
        capture_output=True,
        text=True,
    )
    assert done.returncode != 0
    assert "macOS 14 has no setMathMode:" in done.stderr


def test_a_buffer_that_is_freed_before_any_work_needs_the_first_fill(tmp_path):
    script = "import metalrt; metalrt.device().empty(1 << 28, 'uint8')"  # too large to be kept
    run_python("-c", script, env=standin.environment(working_set=1 << 30))
    library = planted(tmp_path, "residency.m", "touch_gpu(device);", "")
    broken = standin.environment(library, working_set=1 << 30)
    assert "stays wired" in run_python("-c", script, env=broken, status=70)
