"""Compiled kernels on disk. The cache only saves time: any trouble with it counts as a miss."""

import contextlib
import hashlib
import os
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
    """The digest fails for a damaged entry, and for one that another process is still writing."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return content if digest == _digest(path.name, content) else None


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returned for this key before, if its entry is intact; else builds it again."""
    path = directory() / f"{hashlib.sha256(key.encode()).hexdigest()}.kernel"
    content = _read(path)
    if content is None:
        content = build()
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.write_bytes(_digest(path.name, content) + content)
    return content
