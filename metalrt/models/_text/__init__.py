"""The text layer: from messages to tokens, and from tokens to text.

`Model.generate`, the command line and the server share it. Only `folder`, `gguf` and `template`
need the `models` extra, and they are imported on first use.
"""

import functools
from collections.abc import Callable
from pathlib import Path

from metalrt.models._extra import models_extra
from metalrt.models._gguf import Header, read_header
from metalrt.models._source import Source, locate
from metalrt.models._text.files import Files
from metalrt.models._text.tokenizer import Tokenizer

__all__ = ["Tokenizer", "capture_tokenizer", "load_tokenizer"]


def load_tokenizer(source: Source) -> Tokenizer | None:
    """The tokenizer of a checkpoint, or None if it has none. No tensor is read or needed.

    `source` is a folder, a GGUF file, a name on the hub, or `hub/name:file.gguf`.
    """
    return capture_tokenizer(locate(source, tensors=False))()


def capture_tokenizer(source: Path | Header) -> Callable[[], Tokenizer | None]:
    """Reads a tokenizer's files now, and returns a function that builds it.

    Building takes up to a second, and may refuse the tokenizer. A program that only has ids needs
    neither.
    """
    if isinstance(source, Header):
        return functools.partial(_build, source)
    return functools.partial(_build, Files(source) if source.is_dir() else read_header(source))


def _build(source: Files | Header) -> Tokenizer | None:
    with models_extra():
        import tokenizers

        from metalrt.models._text import folder, gguf, template  # noqa: F401
    # Version 1 has another interface, and cannot be installed beside transformers.
    if not tokenizers.__version__.startswith("0."):
        raise ImportError(
            f"tokenizers {tokenizers.__version__} is too new; run: pip install 'tokenizers<1'"
        )
    return folder.read(source) if isinstance(source, Files) else gguf.read(source)
