"""Tokenizers and chat templates. Only the modules below this one need the `models` extra."""

from metalrt.models._extra import models_extra
from metalrt.models._gguf import read_header
from metalrt.models._source import Source, locate
from metalrt.models._text.tokenizer import Tokenizer

__all__ = ["Tokenizer", "load_tokenizer"]


def load_tokenizer(source: Source) -> Tokenizer | None:
    """The tokenizer of a checkpoint, or None if it has none. No tensor is read or needed.

    `source` is a folder, a GGUF file, a name on the hub, or `hub/name:file.gguf`.
    """
    path = locate(source, tensors=False)
    with models_extra():
        import tokenizers

        from metalrt.models._text import folder, gguf
    # Version 1 has another interface, and cannot be installed beside transformers.
    if not tokenizers.__version__.startswith("0."):
        raise ImportError(
            f"tokenizers {tokenizers.__version__} is too new; run: pip install 'tokenizers<1'"
        )
    return folder.read(path) if path.is_dir() else gguf.read(read_header(path))
