"""The tokenizer in a GGUF file's metadata. It gives llama.cpp's ids, and so normalises nothing."""

from typing import NamedTuple, TypeVar

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE

from metalrt.models._gguf import Header
from metalrt.models._text.template import ChatTemplates
from metalrt.models._text.tokenizer import Tokenizer

_T = TypeVar("_T")

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # of `token_type`
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes it
_NAMES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}  # GGUF's, and templates'
# A file has room for one `eos_token_id`, and most chat models end with either of two tokens.
_ENDINGS = (
    *("<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)


class _Splitting(NamedTuple):
    """How text is cut into words before merging. Each pattern cuts the pieces of the last."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges
    starts_with_bos: bool = False


def _words(letter: str, digits: str) -> str:
    return (
        rf"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])|[^\r\n\p{{L}}\p{{N}}]?[{letter}]+|\p{{N}}{digits}"
        rf"| ?[^\s{letter}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2 = r"'(?:[stmd]|re|ve|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_SPLITTINGS = {
    name: splitting
    for names, splitting in {
        "llama-bpe llama3 llama-v3 falcon3": _Splitting((_words(r"\p{L}", "{1,3}"),), True, True),
        "smaug-bpe dbrx": _Splitting((_words(r"\p{L}", "{1,3}"),)),
        "qwen2 deepseek-r1-qwen": _Splitting((_words(r"\p{L}", ""),)),
        "qwen35": _Splitting((_words(r"\p{L}\p{M}", ""),)),
        "smollm starcoder refact": _Splitting((r"\p{N}", _GPT2)),
        "gpt-2 mpt olmo": _Splitting((_GPT2,)),
    }.items()
    for name in names.split()
}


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

    def token(self, role: str) -> str | None:
        number = self.value(f"{role}_token_id", int, -1)
        return self.tokens[number] if 0 <= number < len(self.tokens) else None


def read(header: Header) -> Tokenizer | None:
    model = header.metadata.get("tokenizer.ggml.model", "none")
    if model in ("none", "no_vocab"):
        return None
    if model not in ("gpt2", "llama"):
        raise ValueError(f"{header.path}: the tokenizer model {model!r:.80} is not gpt2 or llama")
    try:
        vocabulary = _Vocabulary(header)
        backend = _byte_pairs(vocabulary) if model == "gpt2" else _sentence_pieces(vocabulary)
        named = {
            f"{name}_token": t for role, name in _NAMES.items() if (t := vocabulary.token(role))
        }
        declared = filter(None, map(vocabulary.token, ("eos", "eot", "eom")))
        endings = {*declared, *filter(vocabulary.ids.__contains__, _ENDINGS)}
    except Exception as error:  # the library has no exception of its own
        raise ValueError(f"{header.path}: {error}") from None

    backend.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind != _USER_DEFINED or token in endings)
            for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
            if _NORMAL < kind <= _USER_DEFINED or (token in endings and token in _ENDINGS)
        ]
    )
    sources = {
        key.removeprefix("tokenizer.chat_template").removeprefix(".") or "default": source
        for key, source in header.metadata.items()
        if key.startswith("tokenizer.chat_template") and isinstance(source, str)
    }
    templates = ChatTemplates(header.path, sources, named)
    return Tokenizer(backend, templates, map(vocabulary.ids.__getitem__, endings))


def _byte_pairs(vocabulary: _Vocabulary) -> tokenizers.Tokenizer:
    name = vocabulary.value("pre", str, "default")
    if name not in _SPLITTINGS:
        raise ValueError(f"the pre-tokenizer {name!r:.80} is not one of {', '.join(_SPLITTINGS)}")
    splitting = _SPLITTINGS[name]
    merges = [merge.partition(" ")[::2] for merge in vocabulary.items("merges", str)]
    backend = tokenizers.Tokenizer(BPE(vocabulary.ids, merges, ignore_merges=splitting.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    _start_documents(backend, vocabulary, splitting.starts_with_bos)
    return backend


def _sentence_pieces(vocabulary: _Vocabulary) -> tokenizers.Tokenizer:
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
    model = BPE(ids, merges, unk_token=vocabulary.token("unknown"), byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    prefixed = vocabulary.value("add_space_prefix", bool, True)
    prefix = [normalizers.Prepend(_SPACE)] if prefixed else []
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(prefixed), 0)])
    _start_documents(backend, vocabulary, True)
    return backend


def _start_documents(backend: tokenizers.Tokenizer, vocabulary: _Vocabulary, usual: bool) -> None:
    bos = vocabulary.token("bos")
    if bos and vocabulary.value("add_bos_token", bool, usual):
        first = {"id": "bos", "ids": [vocabulary.ids[bos]], "tokens": [bos]}
        backend.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[first])
