import re
import subprocess

import pytest

from bridge.build import ROOT
from tests.metal.standin import toolchain
from tests.runtime import c_api

HEADER = (ROOT / "bridge" / "metalrt.h").read_text()
FUNCTIONS = set(re.findall(r"^MRT_API [^(]*?(\w+)\(", HEADER, re.MULTILINE))
PAGE = ROOT / "docs" / "c-api.md"


@pytest.fixture(scope="module")
def api_test(tmp_path_factory):
    return c_api.build(c_api.API_TEST, tmp_path_factory.mktemp("c_api") / "api_test")


def test_from_c(api_test, dev):
    done = c_api.run(api_test, dev.kind)
    assert done.returncode == 0, done.stderr


@pytest.mark.standin
def test_the_documented_program_runs(tmp_path):
    (source,) = re.findall(r"```c\n(.*?)```", PAGE.read_text(), re.DOTALL)
    (tmp_path / "twice.c").write_text(source)
    done = c_api.run(c_api.build(tmp_path / "twice.c", tmp_path / "twice"), "metal")
    assert (done.returncode, done.stdout) == (0, "42\n"), done.stderr


def test_every_function_is_documented():
    assert len(FUNCTIONS) > 20
    assert set(re.findall(r"`(mrt_\w+)", PAGE.read_text())) >= FUNCTIONS


@pytest.mark.linux
def test_the_library_exports_its_header_and_little_else():
    library = toolchain.metalrt_folder() / "lib" / "libmetalrt.so"
    listing = subprocess.check_output(["nm", "-Dj", "--defined-only", library], text=True)
    internal = {"mrt_backend_fail", "mrt_cpu_backend", "mrt_cuda_backend"}
    assert set(listing.split()) == FUNCTIONS | internal
