"""The tokenizer in a GGUF file's metadata. It gives llama.cpp's ids, and so normalises nothing."""

from typing import NamedTuple, TypeVar

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE

from metalrt.models._gguf import Header
from metalrt.models._text import ollama
from metalrt.models._text.controls import endings
from metalrt.models._text.stream import SPACE
from metalrt.models._text.tokenizer import Contents, Tokenizer

_T = TypeVar("_T")

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5  # of `token_type`
_NAMES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}  # GGUF's, and templates'
_OPENINGS = ("<start_of_turn>", "<|turn>")  # which some of Gemma's files have as normal tokens


class _Splitting(NamedTuple):
    """How text is cut into words before merging. Each pattern cuts the pieces of the last."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges
    starts_with_bos: bool = False


_CONTRACTION = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"


def _words(letter: str, digits: str) -> str:
    return (
        rf"{_CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?[{letter}]+|\p{{N}}{digits}"
        rf"| ?[^\s{letter}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def _cased_words(ending: str, digits: str) -> str:
    """A capital begins a new word. llama.cpp tells the case of ASCII letters only."""
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = (f"{upper}*{lower}+", f"{upper}+{lower}*")
    return (
        "".join(rf"[^\r\n\p{{L}}\p{{N}}]?{word}{ending}|" for word in words)
        + rf"\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_LLAMA3 = _words(r"\p{L}", "{1,3}")
_GPT2 = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "llama-bpe llama3 llama-v3 falcon3 lfm2": _Splitting((_LLAMA3,), True, True),
        "tekken pixtral": _Splitting((_cased_words("", ""),), True, True),
        "gpt-4o": _Splitting((_cased_words(f"(?:{_CONTRACTION})?", "{1,3}"),)),
        "smaug-bpe dbrx": _Splitting((_LLAMA3,)),
        "qwen2 deepseek-r1-qwen": _Splitting((_words(r"\p{L}", ""),)),
        "qwen35": _Splitting((_words(r"\p{L}\p{M}", ""),)),
        "smollm starcoder refact": _Splitting((r"\p{N}", _GPT2)),
        "gpt-2 mpt olmo": _Splitting((_GPT2,)),
        "default": _Splitting((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    }.items()
    for name in names.split()
}
# Ollama's files often name no splitting, and it then goes by their architecture.
_UNNAMED = {"llama": "default", "gptoss": "gpt-4o", "lfm2": "lfm2", "mistral3": "tekken"}
_UNNAMED |= dict.fromkeys(("qwen2", "qwen3", "qwen3moe"), "qwen2")


class _Vocabulary:
    """The keys under `tokenizer.ggml`, with their types checked."""

    def __init__(self, header: Header) -> None:
        self._metadata = header.metadata
        self.tokens = self.items("tokens", str)
        self.ids = {token: i for i, token in enumerate(self.tokens)}
        count = len(self.tokens)
        self.types = self.items("token_type", int, count, [_NORMAL] * count)

    def value(self, name: str, kind: type[_T], default: _T) -> _T:
        value = self._metadata.get(f"tokenizer.ggml.{name}", default)
        if not isinstance(value, kind):
            raise ValueError(f"tokenizer.ggml.{name} must be of type {kind.__name__}")
        return value

    def items(
        self, name: str, kind: type[_T], count: int | None = None, default: list[_T] | None = None
    ) -> list[_T]:
        items: list[_T] = self.value(name, list, default or [])
        if not items or not isinstance(items[0], kind) or count not in (None, len(items)):
            wanted = f"{count or 'some'} items of type {kind.__name__}"
            raise ValueError(f"tokenizer.ggml.{name} must hold {wanted}, got {items[:4]!r:.80}")
        return items

    def splitting(self) -> _Splitting:
        name = self.value("pre", str, "") or "default"
        if name == "default":
            architecture = str(self._metadata.get("general.architecture"))
            if architecture not in _UNNAMED:
                raise ValueError("tokenizer.ggml.pre names no pre-tokenizer; convert it again")
            name = _UNNAMED[architecture]
        if name == "default" and "<|start_header_id|>" in self.ids:
            name = "llama-bpe"
        if name not in _SPLITTINGS:
            names = ", ".join(_SPLITTINGS)
            raise ValueError(f"the pre-tokenizer {name!r:.80} is not one of {names}")
        return _SPLITTINGS[name]

    def merges(self) -> list[tuple[str, str]]:
        return [merge.partition(" ")[::2] for merge in self.items("merges", str)]

    def token(self, role: str) -> str | None:
        number = self.value(f"{role}_token_id", int, -1)
        return self.tokens[number] if 0 <= number < len(self.tokens) else None


def read(header: Header) -> Tokenizer | None:
    model = header.metadata.get("tokenizer.ggml.model", "none")
    if model in ("none", "no_vocab"):
        return None
    if header.metadata.get("tokenizer.ggml.pre") == "gemma4":  # whose model Ollama calls llama
        model = "gemma4"
    readers = {"gpt2": _byte_pairs, "llama": _sentence_pieces, "gemma4": _gemma4}
    if not isinstance(model, str) or model not in readers:
        raise ValueError(
            f"{header.path}: the tokenizer model {model!r:.80} is not one of {', '.join(readers)}"
        )
    try:
        vocabulary = _Vocabulary(header)
        backend, starts_with_bos = readers[model](vocabulary)
        named = {
            f"{name}_token": t for role, name in _NAMES.items() if (t := vocabulary.token(role))
        }
        bos = vocabulary.token("bos") if starts_with_bos else None
        declared = set(filter(None, map(vocabulary.token, ("eos", "eot", "eom"))))
    except Exception as error:  # the library has no exception of its own
        raise ValueError(f"{header.path}: {error}") from None

    known = endings(vocabulary.ids)
    stops = known | declared
    backend.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind != _USER_DEFINED or token in stops)
            for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
            if _NORMAL < kind <= _USER_DEFINED or token in known or token in _OPENINGS
        ]
    )
    templates = ollama.template(header.metadata) | {
        key.removeprefix("tokenizer.chat_template").removeprefix(".") or "default": source
        for key, source in header.metadata.items()
        if key.startswith("tokenizer.chat_template") and isinstance(source, str)
    }
    first = [] if bos is None else [vocabulary.ids[bos]]
    stop_tokens = [vocabulary.ids[token] for token in stops]
    unused = [i for i, kind in enumerate(vocabulary.types) if kind == _UNUSED]
    return Tokenizer(
        Contents(header.path, backend, templates, named, stop_tokens, first, first, unused)
    )


def _byte_pairs(vocabulary: _Vocabulary) -> tuple[tokenizers.Tokenizer, bool]:
    """As the other readers, it also tells whether a text starts with the BOS token."""
    splitting = vocabulary.splitting()
    model = BPE(vocabulary.ids, vocabulary.merges(), ignore_merges=splitting.whole_words)
    backend = tokenizers.Tokenizer(model)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend, vocabulary.value("add_bos_token", bool, splitting.starts_with_bos)


def _sentence_pieces(vocabulary: _Vocabulary) -> tuple[tokenizers.Tokenizer, bool]:
    """SentencePiece joins whichever neighbours make the piece with the highest score."""
    tokens, ids = vocabulary.tokens, vocabulary.ids
    scores = vocabulary.items("scores", float, len(tokens))
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=lambda token: -scores[ids[token]])
        if vocabulary.types[ids[token]] == _NORMAL
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    usual = "<start_of_turn>" not in ids  # Gemma has no space there, which Ollama does not say
    backend = _characters(vocabulary, merges, vocabulary.value("add_space_prefix", bool, usual))
    return backend, vocabulary.value("add_bos_token", bool, True)


def _gemma4(vocabulary: _Vocabulary) -> tuple[tokenizers.Tokenizer, bool]:
    """Its first files said that it needs no BOS, which llama.cpp overrules too."""
    backend = _characters(vocabulary, vocabulary.merges(), prefixed=False)
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    return backend, True


def _characters(
    vocabulary: _Vocabulary, merges: list[tuple[str, str]], prefixed: bool
) -> tokenizers.Tokenizer:
    """Merges that start from characters, with a token for each byte of an unknown one."""
    model = BPE(vocabulary.ids, merges, unk_token=vocabulary.token("unknown"), byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    prefix = [normalizers.Prepend(SPACE)] if prefixed else []
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(prefixed), 0)])
    return backend
