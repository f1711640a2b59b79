"""Runs llama.cpp's converter and quantiser. Import it before anything imports `gguf`."""

import subprocess
import sys
from unittest import mock

from scripts import fetch

# The converter needs the version of `gguf` that lies beside it.
sys.path[:0] = [str(fetch.llama_cpp()), str(fetch.llama_cpp() / "gguf-py")]


def convert(folder, file, *options):
    import conversion.base
    import convert_hf_to_gguf

    # It knows a tokenizer by a hash, and ours all split text as SmolLM2's does.
    known = mock.patch.object(conversion.base.TextModel, "get_vocab_base_pre", lambda *_: "smollm")
    with known, mock.patch("sys.argv", ["convert", str(folder), f"--outfile={file}", *options]):
        convert_hf_to_gguf.main()


def quantize(source, target, kind, *options):
    subprocess.run([fetch.llama_quantize(), *options, source, target, kind], check=True)
