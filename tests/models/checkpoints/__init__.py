"""Checkpoints for tests, written by transformers, mlx-lm and llama.cpp, and kept under .cache.

Each model is built again only when its own recipe or its builder changes. One child process builds
all that are stale, and so pays for the imports once. Nothing here needs more than transformers
until a conversion is asked for.
"""

import functools
import hashlib
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np

from scripts import fetch
from tests.models.checkpoints.configs import FILES, MODELS

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The sources that each builder's output depends on, besides its own.
_INPUTS = {
    "originals": ("recipe", "editing"),
    "conversions": ("recipe", "editing", "originals", "llama_cpp"),
    "trained": ("llama_cpp",),
}


def _digest(builder, more=b""):
    source = b"".join((HERE / f"{name}.py").read_bytes() for name in (builder, *_INPUTS[builder]))
    return hashlib.sha256(source + more).hexdigest()[:12]


def _folder(builder, name):
    """These are small, and can be copied to a machine with no network."""
    recipe = Path(FILES[name]).read_bytes() + repr(MODELS[name].config).encode()
    return ROOT / ".cache" / "checkpoints" / builder / f"{name}-{_digest(builder, recipe)}"


def _make(folder, build):
    def anew(scratch):
        for outdated in filter(Path.is_dir, folder.parent.glob(f"{folder.name[:-12]}*")):
            shutil.rmtree(outdated)
        scratch.mkdir()
        build(scratch)

    return fetch.once(folder, anew)


def _in_child(builder, argument):
    command = [sys.executable, "-m", f"{__name__}.{builder}", argument]
    child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout[-2000:] + child.stderr[-3000:]


def build_stale(builder, build, first):
    """Runs in the child. Another model's failure is left for the test that asks for that model."""
    _make(_folder(builder, first), functools.partial(build, first))
    for name in MODELS:
        try:
            _make(_folder(builder, name), functools.partial(build, name))
        except Exception:
            traceback.print_exc()


@functools.cache
def _built(builder, name):
    folder = _folder(builder, name)
    if not folder.exists():
        with fetch.locked(folder.parent):  # so that several workers start only one child
            if not folder.exists():
                _in_child(builder, name)
    return folder


@functools.cache
def _trained():
    folder = fetch.CACHE / f"trained-{_digest('trained')}"
    return _make(folder, functools.partial(_in_child, "trained"))


def tiny(name, *, tokenizer=False):
    """The folder of a float32 model of architectures/, with random weights. Do not write to it."""
    return _built("originals", name) / ("chat" if tokenizer else "plain")


def released(name):
    """`tiny(name)` laid out as its makers released it: sharded, with vision and other tensors."""
    return _built("originals", name) / "released"


def expected(name):
    """Tokens [T], and transformers' logits [T, vocabulary] of them for `tiny(name)`."""
    with np.load(_built("originals", name) / "expected.npz") as saved:
        return saved["tokens"].tolist(), saved["logits"]


def converted(name, form):
    """A folder or file that conversions.py makes of `tiny(name, tokenizer=True)`."""
    return _built("conversions", name) / form


def smollm2(kind):
    """SmolLM2's trained weights as a GGUF file of Q8_0, Q4_0 or Q4_K_M."""
    return _trained() / f"{kind}.gguf"


def smollm2_expected(kind):
    """Tokens, and transformers' float32 logits for that file's weights, or for "bfloat16"."""
    with np.load(_trained() / f"{kind}.npz") as saved:
        return saved["tokens"].tolist(), saved["logits"]
