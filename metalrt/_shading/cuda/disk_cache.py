"""Compiled kernels on disk. The cache only saves time: any trouble with it counts as a miss."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("METALRT_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "metalrt")


def _digest(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _read(path: Path) -> bytes | None:
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return content if digest == _digest(path.name, content) else None


def _write(path: Path, content: bytes) -> None:
    """Renames a finished file into place, so that other processes never see part of one."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with open(descriptor, "wb") as file:
            file.write(_digest(path.name, content) + content)
        os.replace(partial, path)
    except BaseException:
        os.unlink(partial)
        raise


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returned for this key before, if its entry is intact; else builds it again."""
    path = directory() / f"{hashlib.sha256(key.encode()).hexdigest()}.kernel"
    content = _read(path)
    if content is None:
        content = build()
        with contextlib.suppress(OSError):
            _write(path, content)
    return content
