"""Small vocabularies of each kind, trained here, against llama.cpp's and transformers' ids.

They are trained on whole lines. Their merges cross any boundary between words, so a text that is
split in the wrong place gets other ids.
"""

import io
import json
import random
import subprocess

import pytest
import sentencepiece
import tokenizers
import transformers
from tokenizers import pre_tokenizers

from metalrt.models._text import load_tokenizer
from metalrt.models._text.prompts import prepare
from scripts import fetch
from tests.models.text.support import small_file, streamed

WORDS = [
    *("the", "boat", "Left", "AT", "dawn", "HTTPServer", "camelCase", "it's", "WE'LL", "'t"),
    *("Fähre", "ÉCOLE", "éÉ", "cafe\u0301", "ก่อน", "你好", "Привет", "🦙", "½", "7", "12345", "٣٤"),
    *(" ", " ", " ", "  ", "    ", "\n", "\n\n", "\n\n\n", "\r\n", "\t", "\xa0"),
    *(".", "!?", "/", "//\n", "-", "(", "$", "<=>", "|", "…"),
]


def babble(seed, count=2000):
    return "".join(random.Random(seed).choices(WORDS, k=count))


LINES = [babble(seed, 12) for seed in range(1500)]
# The build of llama.cpp that runs here predates its fix for combining marks in cased words.
UNMARKED = babble(-1).replace("\u0301", "").replace("\u0e48", "")


def llama_cpp_ids(path, text):
    """With the BOS token, if the file has one."""
    program = fetch.llama_quantize().with_name("llama-tokenize")
    command = [program, "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable"]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    return json.loads(done.stdout)


def trained(backend, **options):
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1500, show_progress=False, **options)
    backend.train_from_iterator(LINES, trainer)
    model = json.loads(backend.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), model["merges"]


@pytest.fixture(scope="module")
def byte_pairs():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens, merges = trained(backend, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())

    def keys(control="<s>"):
        return {
            "tokens": [*tokens, control],
            "token_type": [1] * len(tokens) + [3],
            "merges": [" ".join(merge) for merge in merges],
            "bos_token_id": len(tokens),
        }

    return keys


@pytest.mark.parametrize(
    "pre",
    ["tekken", "gpt-4o", "lfm2", "smaug-bpe", "dbrx", "refact", "qwen2", "qwen35", "default", None],
)
def test_splittings_are_llama_cpps(tmp_path, byte_pairs, pre):
    path = small_file(tmp_path / "a.gguf", "llama", pre=pre, **byte_pairs())
    text = UNMARKED if pre in ("tekken", "gpt-4o") else babble(-1)
    assert load_tokenizer(path).encode(text, bos=True) == llama_cpp_ids(path, text)


@pytest.mark.parametrize(
    ("architecture", "control", "pre"),
    [
        ("llama", "<|start_header_id|>", "llama-bpe"),
        ("gptoss", "<s>", "gpt-4o"),
        ("qwen3", "<s>", "qwen2"),
    ],
)
@pytest.mark.parametrize("unnamed", ["default", None])
def test_ollamas_files_that_name_no_splitting(
    tmp_path, byte_pairs, architecture, control, pre, unnamed
):
    named = small_file(tmp_path / "a.gguf", "llama", pre=pre, **byte_pairs(control))
    path = small_file(tmp_path / "b.gguf", architecture, pre=unnamed, **byte_pairs(control))
    assert load_tokenizer(path).encode(UNMARKED, bos=True) == llama_cpp_ids(named, UNMARKED)


@pytest.mark.parametrize("prefixed", [True, False], ids=["mistral", "gemma3"])
def test_sentencepiece(tmp_path, prefixed):
    """Gemma 3 has no space prefix, and tokens of its own for runs of white space."""
    own = [] if prefixed else ["\n", "\n\n", "\n\n\n", "▁▁", "▁▁▁", "\t"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_writer=(proto := io.BytesIO()),
        model_type="bpe",
        vocab_size=800,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=prefixed,
        user_defined_symbols=own,
        minloglevel=2,
    )
    judge = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    pieces = [judge.id_to_piece(i) for i in range(800)]
    kinds = [4 if x in own else 6 if judge.is_byte(i) else 1 for i, x in enumerate(pieces)]
    keys = {
        "tokens": [x.replace("▁", " ") if x in own else x for x in pieces],
        "token_type": [2, 3, 3, *kinds[3:]],
        "scores": [judge.get_score(i) for i in range(800)],
        "add_space_prefix": prefixed,
    }
    path = small_file(tmp_path / "a.gguf", "llama", model="llama", bos_token_id=1, **keys)
    tokenizer, text = load_tokenizer(path), babble(-1) + "𓀀"
    assert tokenizer.encode(text, bos=True) == llama_cpp_ids(path, text) == [1, *judge.encode(text)]
    assert tokenizer.decode(judge.encode(text)) == text


def character_folder(folder, kind, **settings):
    """Written by transformers' own class for Gemma or Llama 2. Its merges reach `<eos>`."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    tokens, merges = trained(backend, initial_alphabet=list("<eos>"))
    reaching = [["<", "e"], ["<e", "o"], ["<eo", "s"], ["<eos", ">"]]
    tokens = ["<unk>", "<bos>", *(f"<0x{i:02X}>" for i in range(256)), *tokens]
    ids = {x: i for i, x in enumerate([*tokens, *map("".join, reaching)])}
    pairs = [tuple(merge) for merge in reaching + merges]
    theirs = kind(vocab=ids, merges=pairs, bos_token="<bos>", eos_token="<eos>", **settings)
    theirs.add_tokens([tokenizers.AddedToken("<turn|>", lstrip=True, rstrip=True, special=True)])
    theirs.chat_template = (
        "{{ bos_token }}{% for m in messages %}{{ m.content }} <turn|> {% endfor %}A:"
    )
    theirs.save_pretrained(folder)
    return load_tokenizer(folder), theirs


@pytest.mark.parametrize("kind", ["GemmaTokenizer", "LlamaTokenizer"])
def test_folders_of_characters(tmp_path, kind):
    ours, theirs = character_folder(tmp_path, getattr(transformers, kind), add_bos_token=True)
    for text in ("the boat", " 𓀀" + babble(-1)):
        assert ours.encode(text, bos=True) == theirs.encode(text)
        assert ours.decode(ids := ours.encode(text)) == theirs.decode(ids)
        chat = [{"role": "user", "content": text}] * 2
        assert ours.chat(chat) == theirs.apply_chat_template(chat, return_dict=False)
        framed = f"{text}<eos>{text} <turn|> {text}"
        assert ours.encode(framed, special=True, bos=True) == theirs.encode(framed)
    assert ours.decode(ours.stop_tokens) == "<eos><turn|>"
    typed = ours.encode("the<eos>")
    assert ours.decode(typed) == "the<eos>" and not set(typed) & set(ours.stop_tokens)


def test_a_continued_text_keeps_its_space_and_a_new_answer_does_not(tmp_path):
    ours, _ = character_folder(tmp_path, transformers.LlamaTokenizer)
    ids = ours.encode("AT dawn.")
    assert "".join(streamed(ours, ids)) == " AT dawn."
    for raw, text in ((True, " AT dawn."), (False, "AT dawn.")):
        assert "".join(map(prepare(ours, "the boat Left", raw=raw).stream().push, ids)) == text
