import functools
import json
import shutil
import weakref

import gguf

from metalrt.models._source import locate
from metalrt.models._text import load_tokenizer
from scripts import fetch
from tests.models.checkpoints import SMOLLM2

TEXTS = [
    "",
    " Hello,  world!\n\n\tIt's 12345 o'CLOCK ",
    "naïve cafe\u0301 你好 🦙🚀 ก่อน \ufffd!",
    "def f(x):\r\n    return x ** 2  # <not a token>",
]


def vocabulary_file(name):
    return fetch.llama_cpp() / "models" / f"ggml-vocab-{name}.gguf"


@functools.cache
def gguf_tokenizer(name):
    return load_tokenizer(vocabulary_file(name))


_sizes = weakref.WeakKeyDictionary()


def size_of(tokenizer):
    """One more than the largest id."""
    if tokenizer not in _sizes:
        _sizes[tokenizer] = 1 + max(
            [*tokenizer._backend.get_vocab(False).values(), *tokenizer._added.values()]
        )
    return _sizes[tokenizer]


def template(name):
    return (fetch.llama_cpp() / "models" / "templates" / f"{name}.jinja").read_text()


def smol_folder(folder, **settings):
    """SmolLM2's tokenizer, with changes to its config. None removes a setting."""
    source = locate(SMOLLM2, tensors=False)
    folder.mkdir(exist_ok=True)
    shutil.copy(source / "tokenizer.json", folder)
    config = json.loads((source / "tokenizer_config.json").read_text()) | settings
    config = {name: value for name, value in config.items() if value is not None}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def streamed(tokenizer, ids):
    stream = tokenizer.stream()
    return [*map(stream.push, ids), stream.finish()]


def small_file(path, architecture="unheard-of", **changes):
    keys = {
        "ggml.model": "gpt2",
        "ggml.pre": "qwen2",
        "ggml.tokens": ["a", "b", "ab", "<think>", "<s>", "<|im_end|>"],
        "ggml.token_type": [1, 1, 1, 4, 3, 4],
        "ggml.merges": ["a b"],
        "ggml.bos_token_id": 4,
    } | {f"ggml.{name}" if "." not in name else name[1:]: v for name, v in changes.items()}
    writer = gguf.GGUFWriter(path, architecture)
    for name, value in keys.items():
        if type(value) is int:
            writer.add_uint32(f"tokenizer.{name}", value)
        elif value is not None:
            writer.add_key_value(f"tokenizer.{name}", value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path
