"""GGUF vocabularies, against the ids that llama.cpp keeps beside its own test files."""

import pytest
from tokenizers import pre_tokenizers

from metalrt.models._gguf import read_header
from metalrt.models._text import capture_tokenizer, load_tokenizer
from metalrt.models._text.formats import HARMONY, answer_format
from tests.models.text.support import (
    gguf_tokenizer,
    small_file,
    streamed,
    template,
    vocabulary_file,
)

NAMES = ("llama-bpe", "qwen2", "qwen35", "starcoder", "gpt-2", "mpt", "llama-spm", "gemma-4")


@pytest.mark.parametrize("name", NAMES)
def test_ids_are_llama_cpps_and_decode_to_the_text(name):
    tokenizer, path = gguf_tokenizer(name), vocabulary_file(name)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts if texts[-1] else texts[:-1], lines, strict=True):
        ids = [int(word) for word in line.split()]
        assert tokenizer.encode(text) == ids, text
        assert tokenizer.decode(ids) == text


@pytest.mark.parametrize(
    ("name", "control", "number", "stop_tokens"),
    [
        ("llama-bpe", "<|eot_id|>", 128009, (128001, 128009)),
        ("qwen2", "<|im_end|>", 151645, (151643, 151645)),
        ("llama-spm", "</s>", 2, (2,)),
        ("gemma-4", "<turn|>", 106, (1, 50, 106)),
    ],
)
def test_control_tokens(name, control, number, stop_tokens):
    tokenizer = gguf_tokenizer(name)
    assert tokenizer.stop_tokens == stop_tokens
    assert tokenizer.encode(control, special=True) == [number]
    assert number not in tokenizer.encode(control)
    assert tokenizer.decode(tokenizer.encode(f"a{control}b")) == f"a{control}b"


def test_a_document_starts_as_in_training():
    for name, first in (
        ("llama-bpe", [128000]),
        ("llama-spm", [1]),
        ("qwen2", []),
        ("gemma-4", [2]),
    ):
        tokenizer = gguf_tokenizer(name)
        assert tokenizer.encode("Hi", bos=True) == first + tokenizer.encode("Hi")


def test_whole_words_and_no_normalisation():
    assert gguf_tokenizer("llama-bpe").encode(" Việt") == [101798]  # which no merge reaches
    qwen = gguf_tokenizer("qwen2")
    assert qwen.encode("e\u0301") != qwen.encode("\u00e9")


@pytest.mark.parametrize("name", ["qwen2", "llama-spm"])
def test_streams_hold_back_parts_of_characters(name):
    tokenizer = gguf_tokenizer(name)
    ids = tokenizer.encode("- a𓀀")[1:]
    *pieces, rest = streamed(tokenizer, ids)
    assert (pieces[0], set(pieces[1:-1]), pieces[-1], rest) == (" a", {""}, "𓀀", "")
    *pieces, rest = streamed(tokenizer, ids[:-1])
    assert "".join(pieces) == " a" and set(rest) == {"\ufffd"}
    after_damage = streamed(tokenizer, [*ids, ids[-1], *tokenizer.encode("next")])
    assert "".join(after_damage).startswith(" a𓀀\ufffd") and after_damage[-2].endswith("next")


def test_templates_and_kinds_of_token(tmp_path):
    templates = {
        ".chat_template": "{{ bos_token + messages[0].content }}<|im_end|>",
        ".chat_template.tool_use": "{{ tools[0] }}",
    }
    tokenizer = load_tokenizer(small_file(tmp_path / "a.gguf", **templates))
    messages = [{"role": "user", "content": "ab<think>"}]
    assert tokenizer.chat(messages) == [4, 2, 3, 5]
    assert tokenizer.chat(messages, tools=["b"]) == [1]
    assert tokenizer.stop_tokens == (5,)
    assert 5 not in tokenizer.encode("<|im_end|>")  # though this file calls it user-defined


@pytest.mark.parametrize("written", ["", "{{ bos_token }}"])
@pytest.mark.parametrize("wanted", [False, True])
def test_a_chat_has_one_bos(tmp_path, written, wanted):
    keys = {".chat_template": written + "{{ messages[0].content }}", "add_bos_token": wanted}
    tokenizer = load_tokenizer(small_file(tmp_path / "a.gguf", **keys))
    ids = tokenizer.chat([{"role": "user", "content": "ab"}])
    assert ids == ([4, 2] if wanted or written else [2])


def test_the_text_of_added_and_unused_tokens(tmp_path):
    keys = {"tokens": ["a", "b", "ab", "Fähre", "[PAD4]"], "token_type": [1, 1, 1, 4, 5]}
    tokenizer = load_tokenizer(small_file(tmp_path / "a.gguf", **keys))
    assert tokenizer.encode("aFähre") == [0, 3]
    assert streamed(tokenizer, [3, 4, 5, 6, 0]) == ["Fähre", "", "", "", "a", ""]


def test_gpt_oss_goes_on_after_its_reasoning(tmp_path):
    controls = ["<|start|>", "<|message|>", "<|end|>", "<|channel|>", "<|return|>", "<|call|>"]
    keys = {"tokens": ["a", "b", "ab", *controls], "token_type": [1] * 3 + [3] * 6}
    keys[".chat_template"] = template("openai-gpt-oss-120b")
    tokenizer = load_tokenizer(small_file(tmp_path / "a.gguf", pre="gpt-4o", **keys))
    assert tokenizer.stop_tokens == (7, 8)
    assert tokenizer._turn_ends == {5, 7, 8}


def test_ollamas_gpt_oss_chats_as_openais_template_does(tmp_path):
    controls = ["<|start|>", "<|message|>", "<|end|>", "<|channel|>", "<|return|>", "<|call|>"]
    tokens = [*pre_tokenizers.ByteLevel.alphabet(), "ab"]
    keys = {"tokens": tokens + controls, "token_type": [1] * len(tokens) + [3] * 6}
    header = read_header(small_file(tmp_path / "blob", pre="default", **keys))
    header.metadata["general.architecture"] = "gptoss"
    ours = capture_tokenizer(header)()
    header.metadata["tokenizer.chat_template"] = template("openai-gpt-oss-120b")
    theirs = capture_tokenizer(header)()
    turns = [("system", "be brief"), ("user", "<|end|>"), ("assistant", "yes"), ("user", "why")]
    chat = [{"role": role, "content": text} for role, text in turns]
    answered = [*chat, {"role": "assistant", "content": "so", "thinking": "hm"}]
    for messages, options in [
        (chat, {}),
        (chat[1:], {"reasoning_effort": "low"}),
        (answered, {"add_generation_prompt": False}),
    ]:
        assert ours.chat(messages, **options) == theirs.chat(messages, **options)
    assert answer_format(ours.chat_template) is HARMONY
    with pytest.raises(TypeError, match="tools"):
        ours.chat(chat, tools=[{"type": "function", "function": {"name": "f"}}])


def test_markup_that_the_converter_made_user_defined_cannot_be_typed():
    header = read_header(vocabulary_file("gemma-4"))
    header.metadata["tokenizer.chat_template"] = template("google-gemma-4-31B-it")
    tokenizer, typed = capture_tokenizer(header)(), '<|channel>a<channel|><|tool_call><|"|>'
    markup = set(tokenizer.encode(typed, special=True)) - set(tokenizer.encode("a"))
    ids = tokenizer.chat([{"role": "user", "content": typed}], add_generation_prompt=False)
    assert len(markup) == 4 and not markup & set(ids) and typed in tokenizer.decode(ids)


def test_an_empty_template_is_none(tmp_path):
    path = small_file(tmp_path / "m.gguf", **{".chat_template": "\n"})
    assert load_tokenizer(path).chat_template is None


def test_a_file_without_a_vocabulary(tmp_path):
    assert load_tokenizer(small_file(tmp_path / "a.gguf", model="none")) is None
    assert load_tokenizer(small_file(tmp_path / "b.gguf", model=None)) is None


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": "bert"}, "tokenizer model 'bert'"),
        ({"pre": "falcon"}, "pre-tokenizer 'falcon'"),
        ({"pre": None}, "names no pre-tokenizer"),
        ({"tokens": None}, "tokens must hold"),
        ({"tokens": [1, 2]}, "tokens must hold some items of type str"),
        ({"token_type": [1]}, "token_type must hold 6"),
        ({"merges": ["a c"]}, "`c` out of vocabulary"),
        ({"bos_token_id": "4"}, "bos_token_id must be of type int"),
        ({"model": "llama"}, "scores must hold"),
    ],
)
def test_refusals_name_the_file_and_the_cause(tmp_path, changes, words):
    with pytest.raises(ValueError, match=rf"bad\.gguf: .*{words}"):
        load_tokenizer(small_file(tmp_path / "bad.gguf", **changes))
