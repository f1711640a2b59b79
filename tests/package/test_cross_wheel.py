"""The macOS wheel, built here by setup.py's macOS branch. Only a Mac can show that it loads."""

import hashlib
import os
import re
import struct
import subprocess
import sys
import zipfile

import pytest

from bridge.build import FRAMEWORKS, ROOT, extension_sources
from tests.metal.standin import toolchain

PYTHON = "{}{}".format(*sys.version_info)
LIBRARY = "metalrt/lib/libmetalrt.dylib"
MODULES = [f"{name.replace('.', '/')}.cpython-{PYTHON}-darwin.so" for name in extension_sources()]

pytestmark = [pytest.mark.linux, pytest.mark.slow]


def tool(name, *arguments):
    return subprocess.check_output([f"llvm-{name}-22", *arguments], text=True)


def check_signature(path):
    """The kernel kills a process that maps a page whose hash is not in the code directory."""
    data = path.read_bytes()
    start = int(re.search(r"LC_CODE_SIGNATURE.*?dataoff (\d+)", tool("otool", "-l", path), re.S)[1])
    directory = start + struct.unpack_from(">5I", data, start)[4]
    magic, _, _, _, hashes, _, _, pages, limit = struct.unpack_from(">9I", data, directory)
    assert (magic, limit, pages) == (0xFADE0C02, start, -(-start // 4096))
    signed = data[:limit]
    expected = b"".join(
        hashlib.sha256(signed[i : i + 4096]).digest() for i in range(0, limit, 4096)
    )
    assert data[directory + hashes :].startswith(expected)


def check_contents(folder):
    files = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    package = toolchain.metalrt_folder()
    paths = (*package.rglob("*"), *package.glob("shaders/**/*"))  # rglob does not enter the link
    sources = (p for p in paths if p.suffix in (".py", ".pyi", ".metal", ".h", ".typed"))
    expected = {str(path.relative_to(package.parent)) for path in sources} | {LIBRARY, *MODULES}
    assert {name for name in files if ".dist-info/" not in name} == expected
    assert "metalrt/shaders/runtime/copy.metal" in files and "metalrt/include/metalrt.h" in files


def check_library(path):
    linked = re.findall(r"^\t\S*/(\S+) \(", tool("otool", "-L", path), re.M)
    system = ["libobjc.A.dylib", "libSystem.B.dylib", *FRAMEWORKS]
    assert sorted(linked) == sorted(["libmetalrt.dylib", *system])
    assert tool("otool", "-D", path).split()[-1] == "@rpath/libmetalrt.dylib"

    symbols = tool("nm", "-m", path)
    assert (
        "_mrt_metal_backend" in symbols and "_MTLCreateSystemDefaultDevice (from Metal)" in symbols
    )
    assert "dynamically looked up" not in symbols
    # A strong reference to this class would stop the library from loading on macOS 14.
    assert "weak external _OBJC_CLASS_$_MTLResidencySetDescriptor" in symbols
    assert not re.search("standin|simulator|cuda_", symbols)


def check_module(path):
    commands = tool("otool", "-l", path)
    assert "name @rpath/libmetalrt.dylib" in commands
    assert re.findall(r"^ +path (\S+)", commands, re.M) == ["@loader_path/../lib"]
    symbols = tool("nm", "-m", path)
    assert f"external _PyInit_{path.name.partition('.')[0]}" in symbols
    left_open = re.findall(r"(\S+) \(dynamically looked up\)", symbols)
    assert left_open and all(re.match("__?Py", name) for name in left_open)


# One test, since under xdist each worker would repeat a shared fixture's build.
def test_the_macos_wheel(tmp_path):
    command = [sys.executable, ROOT / "scripts" / "cross-wheel", "--outdir", tmp_path]
    # The modules are only inspected, so they go unoptimised. The library keeps its -O3.
    variables = os.environ | {"CCC_OVERRIDE_OPTIONS": "#s/^-O2$/-O0/"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    (wheel,) = tmp_path.glob(f"metalrt-*-cp{PYTHON}-cp{PYTHON}-macosx_14_0_arm64.whl")
    folder = tmp_path / "unpacked"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)

    check_contents(folder)
    check_library(folder / LIBRARY)
    for name in MODULES:
        check_module(folder / name)
    for name in (LIBRARY, *MODULES):
        headers = tool("otool", "-hlv", folder / name)
        assert re.search(r"MH_MAGIC_64 +ARM64 ", headers) and "minos 14.0" in headers
        check_signature(folder / name)
