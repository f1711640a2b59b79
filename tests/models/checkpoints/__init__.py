"""Checkpoints for tests, written by transformers, mlx-lm and llama.cpp, and kept under .cache.

Each set is built by one child process, which pays for the imports once, and is built again when its
builder's source changes. Nothing here needs more than transformers until a conversion is asked for.
"""

import functools
import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from scripts import fetch

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
ARCHITECTURES = ("llama", "qwen3", "qwen3_5", "qwen3_5_moe", "qwen3_next")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The sources that each builder's output depends on, besides its own.
_INPUTS = {
    "originals": ("configs", "editing"),
    "conversions": ("configs", "editing", "originals", "llama_cpp"),
    "trained": ("llama_cpp",),
}


@functools.cache
def _built(builder):
    source = b"".join((HERE / f"{name}.py").read_bytes() for name in (builder, *_INPUTS[builder]))
    # The trained files are large, and the rest can be copied to a machine with no network.
    cache = fetch.CACHE if builder == "trained" else ROOT / ".cache" / "checkpoints"

    def build(folder):
        for outdated in filter(Path.is_dir, cache.glob(f"{builder}-*")):
            shutil.rmtree(outdated)
        folder.mkdir()
        command = [sys.executable, "-m", f"{__name__}.{builder}", folder]
        child = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert child.returncode == 0, child.stdout[-2000:] + child.stderr[-3000:]

    return fetch.once(cache / f"{builder}-{hashlib.sha256(source).hexdigest()[:12]}", build)


def tiny(name, *, tokenizer=False):
    """The folder of a float32 model of configs.py, with random weights. Do not write to it."""
    return _built("originals") / name / ("chat" if tokenizer else "plain")


def released(name):
    """`tiny(name)` laid out like Qwen's own: sharded, with vision and MTP tensors."""
    return _built("originals") / name / "released"


def expected(name):
    """Tokens [T], and transformers' logits [T, vocabulary] of them for `tiny(name)`."""
    with np.load(_built("originals") / name / "expected.npz") as saved:
        return saved["tokens"].tolist(), saved["logits"]


def converted(name, form):
    """A folder or file that conversions.py makes of `tiny(name, tokenizer=True)`."""
    return _built("conversions") / name / form


def smollm2(kind):
    """SmolLM2's trained weights as a GGUF file of Q8_0, Q4_0 or Q4_K_M."""
    return _built("trained") / f"{kind}.gguf"


def smollm2_expected(kind):
    """Tokens, and transformers' float32 logits for that file's weights, or for "bfloat16"."""
    with np.load(_built("trained") / f"{kind}.npz") as saved:
        return saved["tokens"].tolist(), saved["logits"]
