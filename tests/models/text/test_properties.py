"""Seeded property tests: typed text stays text, and a stream gives the text of its tokens."""

import itertools
import re

import pytest
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from metalrt.models._gguf import read_header
from metalrt.models._source import locate
from metalrt.models._text import load_tokenizer
from tests.models.checkpoints import SMOLLM2
from tests.models.text.support import (
    gguf_tokenizer,
    smol_folder,
    streamed,
    template,
    vocabulary_file,
)

CONTROL = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<\w+_of_turn>|\[/?[A-Z_]+\]")
DIGITS = "9084716253374150826104735"


def conversation(field):
    """Has a string from `field()` in each place that a caller can fill."""
    name, key = field(), field()
    schema = {"type": "string", "description": field(), "enum": [field()], field(): field()}
    parameters = {"type": "object", "properties": {key: schema}, "required": [key]}
    function = {"name": name, "description": field(), "parameters": parameters}
    call = {"id": "123456789", "function": {"name": name, "arguments": {key: field()}}}
    messages = [
        {"role": "system", "content": field()},
        {"role": "user", "content": [{"type": "text", "text": field()} for _ in range(3)]},
        {"role": "assistant", "content": field(), "reasoning_content": field()},
        {"role": "user", "content": field() + DIGITS, "name": field()},
        {"role": "assistant", "reasoning_content": field(), "tool_calls": [call]},
        {"role": "tool", "content": field(), "name": name, "tool_call_id": "123456789"},
    ]
    return messages, [{"type": "function", "function": function}]


def fragments(rng, controls):
    """Control tokens, cut anywhere, and with what templates strip or delete around the cuts."""
    while True:
        control = str(rng.choice(controls))
        cuts = [0, *sorted(rng.integers(len(control) + 1, size=rng.integers(3))), len(control)]
        pieces = [control[start:end] for start, end in itertools.pairwise(cuts)]
        if rng.random() < 0.3:
            yield str(rng.choice(["", "/no_think", "/think", "/system_override"])).join(pieces)
        else:
            yield from (piece + str(rng.choice(["", "", " ", "\n"])) for piece in pieces if piece)


@pytest.mark.parametrize(
    "name",
    [
        "Qwen3.5-4B",
        "Qwen3-Coder",
        "meta-llama-Llama-3.1-8B-Instruct",
        "google-gemma-4-31B-it",
        "openai-gpt-oss-120b",
        "mistralai-Mistral-Nemo-Instruct-2407",
        "HuggingFaceTB-SmolLM3-3B",
        "LFM2.5-Instruct",
        "ibm-granite-granite-4.0",
    ],
)
def test_no_field_of_a_message_makes_a_control_token(tmp_path, rng, name):
    source = template(name)
    controls = sorted({*CONTROL.findall(source), "<|im_end|>"})
    folder = smol_folder(tmp_path, chat_template=source, additional_special_tokens=controls)
    ours, theirs = load_tokenizer(folder), PreTrainedTokenizerFast.from_pretrained(folder)

    def chat(field):
        messages, tools = conversation(field)
        if "tool_calls" not in source:  # a call alone would be refused
            messages[4]["content"] = "Wait."
        variables = {"tools": tools} if "tools" in source else {}
        return ours.chat(messages, **variables), messages, variables

    def skeleton(ids):
        return [token for token in ids if token in ours._controls]

    harmless, messages, variables = chat(map("w{}".format, itertools.count()).__next__)
    messages[1]["content"] = "".join(part["text"] for part in messages[1]["content"])
    messages[4].setdefault("content", "")
    options = {"add_generation_prompt": True, "return_dict": False, **variables}
    assert harmless == theirs.apply_chat_template(messages, **options)
    typed = fragments(rng, controls)
    for _ in range(150):
        ids, messages, _ = chat(typed.__next__)
        assert skeleton(ids) == skeleton(harmless), messages
        assert DIGITS in ours.decode(ids)


def spelt_bytes(name):
    """Each token's bytes, from the file alone."""
    if name == "folder":
        theirs = PreTrainedTokenizerFast.from_pretrained(locate(SMOLLM2, tensors=False))
        tokens = theirs.convert_ids_to_tokens(range(len(theirs)))
        kinds = [1] * len(tokens)
    else:
        metadata = read_header(vocabulary_file(name)).metadata
        tokens, kinds = (metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}

    def spell(token, kind):
        if kind == 6:
            return bytes([int(token[1:-1], 16)])
        if kind != 1:
            return b"" if kind == 5 else token.encode()
        if name in ("llama-spm", "gemma-4"):
            return token.replace("▁", " ").encode()
        return bytes(map(byte_of.get, token))

    return list(map(spell, tokens, kinds))


@pytest.mark.parametrize("name", ["folder", "qwen35", "mpt", "llama-spm", "gemma-4"])
def test_a_stream_gives_the_text_of_its_bytes(rng, name):
    tokenizer = load_tokenizer(SMOLLM2) if name == "folder" else gguf_tokenizer(name)
    spelt = [*spelt_bytes(name), b"", b""]
    assert list(map(tokenizer._token_bytes, range(len(spelt)))) == spelt
    partial = [i for i, data in enumerate(spelt) if "\ufffd" in data.decode(errors="replace")]
    for _ in range(300):
        ids = [
            partial[rng.integers(len(partial))] if rng.random() < 0.6 else rng.integers(len(spelt))
            for _ in range(rng.integers(1, 12))
        ]
        text = b"".join(spelt[token] for token in ids).decode(errors="replace")
        assert "".join(streamed(tokenizer, ids)) == text
        assert tokenizer.decode(ids) == text.removeprefix(" " * (name == "llama-spm"))


def test_replacement_characters_stream():
    tokenizer = gguf_tokenizer("qwen2")
    assert all(streamed(tokenizer, tokenizer.encode("\ufffd" * 8000))[:-1])


def test_a_stop_string_inside_tokens():
    tokenizer = gguf_tokenizer("qwen2")
    ids = [token for word in (" low", " wat", "er") for token in tokenizer.encode(word)]
    stream = tokenizer.stream(stop=["w water"])
    assert [*map(stream.push, ids), stream.finish()] == [" lo", "", "", ""]
    assert stream.stopped == "w water"
    stream = tokenizer.stream(stop="w water")
    assert [*map(stream.push, ids[:2]), stream.finish()] == [" lo", "", "w wat"]
    assert stream.stopped is None


def test_stop_strings_end_the_text_however_tokens_cut_it(rng):
    tokenizer = gguf_tokenizer("qwen2")

    def word(most):
        return "".join(rng.choice(list("ab 𓀀"), rng.integers(1, most + 1)))

    for _ in range(1000):
        words, stops = [word(4) for _ in range(5)], [word(4) for _ in range(rng.integers(1, 4))]
        whole = expected = "".join(words)
        for end in range(len(whole) + 1):
            if met := [len(stop) for stop in stops if whole[:end].endswith(stop)]:
                expected = whole[: end - max(met)]
                break
        stream = tokenizer.stream(stops)
        ids = [token for piece in words for token in tokenizer.encode(piece)]
        assert "".join([*map(stream.push, ids), stream.finish()]) == expected
        assert (stream.stopped in stops) == bool(met)
