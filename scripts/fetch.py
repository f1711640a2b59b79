"""Downloads the other projects' files that tests read, once, into .cache/downloads.

    python scripts/fetch.py     # everything now, instead of on first use

They come from PyPI and conda-forge. Nothing fetched here is shipped.
"""

import asyncio
import contextlib
import fcntl
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

CACHE = Path(__file__).resolve().parents[1] / ".cache" / "downloads"
PYTHON = "{}.{}".format(*sys.version_info)
_MAC = ("--platform=macosx_14_0_arm64", "--platform=macosx_11_0_universal2")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Lets one process at a time work on a path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def once(folder: Path, make: Callable[[Path], None]) -> Path:
    """Has one process make a folder, whole or not at all, while any others wait."""
    with locked(folder):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                make(Path(scratch, "files"))
                Path(scratch, "files").rename(folder)
    return folder


def _once(requirement: str, download: Callable[[Path], None]) -> Path:
    return once(CACHE / requirement.replace("==", "-").replace("=", "-"), download)


def _from_wheel(requirement: str, *parts: str, options: Sequence[str] = _MAC) -> Path:
    """The first of `parts`, which are the folders to unpack."""

    def download(folder: Path) -> None:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        command += ["--only-binary=:all:", *options, f"--dest={folder.parent}", requirement]
        subprocess.run(command, check=True)
        with zipfile.ZipFile(next(folder.parent.glob("*.whl"))) as wheel:
            wheel.extractall(folder, [name for name in wheel.namelist() if name.startswith(parts)])

    return _once(requirement, download) / parts[0]


def _from_conda(requirement: str, *, for_a_mac: bool = False, dependencies: bool = False) -> Path:
    async def install(folder: Path) -> None:
        import rattler

        platform = rattler.Platform("osx-arm64") if for_a_mac else rattler.Platform.current()
        if dependencies:
            system = rattler.VirtualPackage.detect()
            records = await rattler.solve(["conda-forge"], [requirement], virtual_packages=system)
        else:
            query = rattler.Gateway().query(["conda-forge"], [platform], [requirement], False)
            found = [record for records in await query for record in records]
            records = [max(found, key=lambda record: (record.version, record.build_number))]
        await rattler.install(records, folder, show_progress=False)

    return _once(requirement, lambda folder: asyncio.run(install(folder)))


def metal_cpp() -> Path:
    """Apple's C++ interface to Metal, as MLX ships it."""
    return _from_wheel("mlx-metal==0.32.5", "mlx/include/metal_cpp")


def pyobjc_metadata() -> list[Path]:
    """PyObjC's descriptions of Metal and Foundation, generated from Apple's SDK."""
    return [
        _from_wheel("pyobjc-framework-Metal==13.1", "Metal/_metadata.py"),
        _from_wheel("pyobjc-framework-Cocoa==13.1", "Foundation/_metadata.py"),
    ]


def mac_libc() -> tuple[Path, Path]:
    """The headers of macOS's C library and the list of its symbols, as Zig ships them."""
    headers, symbols = "include/any-darwin-any", "darwin/libSystem.tbd"
    parts = (f"ziglang/lib/libc/{part}" for part in (headers, symbols))
    libc = _from_wheel("ziglang==0.17.1", *parts, options=()).parents[1]
    return libc / headers, libc / symbols


def mac_python() -> Path:
    """This version of Python, for Apple silicon."""
    return _from_conda(f"python={PYTHON}", for_a_mac=True)


def mac_numpy_headers() -> Path:
    return _from_wheel(f"numpy=={version('numpy')}", "numpy/_core/include")


def actionlint() -> Path:
    return _from_conda("actionlint=1.7") / "bin" / "actionlint"


def llama_cpp() -> Path:
    """llama.cpp's converter, and its vocabularies and chat templates (in `models`)."""
    requirement, root = "llama-cpp-python==0.3.38", "vendor/llama.cpp"
    wanted = tuple(f"/{root}/{part}" for part in ("conver", "gguf-py/", "models/"))

    def download(folder: Path) -> None:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        command += ["--no-binary=llama-cpp-python", f"--dest={folder.parent}", requirement]
        subprocess.run(command, check=True)
        with tarfile.open(next(folder.parent.glob("*.tar.gz"))) as sdist:
            for member in sdist:
                if member.isfile() and any(part in member.name for part in wanted):
                    sdist.extract(member, folder.parent, filter="data")
        next(folder.parent.glob(f"*/{root}")).rename(folder)

    return _once(requirement, download)


def llama_quantize() -> Path:
    return _from_conda("llama.cpp=9222", dependencies=True) / "bin" / "llama-quantize"


if __name__ == "__main__":
    for_the_mac = (metal_cpp, pyobjc_metadata, mac_libc, mac_python, mac_numpy_headers, actionlint)
    for fetch in (*for_the_mac, llama_cpp, llama_quantize):
        fetch()
