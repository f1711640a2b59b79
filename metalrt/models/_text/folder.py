"""The tokenizer of a folder as transformers writes it."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import tokenizers

from metalrt.models._source import read_json, refuse_pointer
from metalrt.models._text.template import ChatTemplates
from metalrt.models._text.tokenizer import Tokenizer

_OLDER_FILES = ("tokenizer.model", "vocab.json")
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

Settings = Mapping[str, object]


def read(folder: Path) -> Tokenizer | None:
    path = folder / "tokenizer.json"
    if not path.exists():
        for name in _OLDER_FILES:
            if (folder / name).exists():
                raise ValueError(
                    f"{folder}: there is a {name} but no tokenizer.json; transformers writes one "
                    "with AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
                )
        return None
    text = _read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library has no exception of its own
        raise ValueError(f"{path}: damaged, or not a tokenizer: {error}") from None
    backend.no_truncation()
    backend.no_padding()

    config = _settings(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # an older checkpoint
        config = {**config, **_settings(folder / "special_tokens_map.json")}
    try:
        named = _add_tokens(backend, config)
        templates = ChatTemplates(folder, _templates(folder, config), named)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{folder}: damaged tokenizer settings: {error!r}") from None
    own = backend.token_to_id(named.get("eos_token", ""))
    return Tokenizer(backend, templates, [*_end_tokens(folder), *([] if own is None else [own])])


def _read_text(path: Path) -> str:
    refuse_pointer(path)
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: damaged: {error}") from None


def _settings(path: Path) -> Settings:
    return read_json(path) if path.exists() else {}


def _content(token: object) -> str | None:
    """A token is its text, or an object with that and its flags."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) and content else None


def _add_tokens(backend: tokenizers.Tokenizer, config: Settings) -> dict[str, str]:
    """Adds the tokens that only the config lists, and returns those with names."""
    listed = config.get("added_tokens_decoder")
    if isinstance(listed, dict):
        for number in sorted(listed, key=int):
            flags = {flag: listed[number][flag] for flag in _FLAGS if flag in listed[number]}
            backend.add_tokens([tokenizers.AddedToken(listed[number]["content"], **flags)])
    named = {
        name: content
        for name, token in config.items()
        if name.endswith("_token") and (content := _content(token))
    }
    controls = list(named.values())
    for tokens in map(config.get, _TOKEN_LISTS):
        tokens = list(tokens.values()) if isinstance(tokens, dict) else tokens
        if isinstance(tokens, list):
            controls += filter(None, map(_content, tokens))
    known = {t.content for t in backend.get_added_tokens_decoder().values() if t.special}
    backend.add_special_tokens([content for content in controls if content not in known])
    return named


def _templates(folder: Path, config: Settings) -> dict[str, str]:
    """From the first that has any: files of their own, the config, and a processor's JSON file."""
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    if files:
        return {name: _read_text(path) for name, path in files.items()}
    found = config.get("chat_template")
    found = found or _settings(folder / "chat_template.json").get("chat_template")
    if isinstance(found, list):
        return {entry["name"]: entry["template"] for entry in found}
    return {"default": found} if isinstance(found, str) else {}


def _end_tokens(folder: Path) -> Iterator[int]:
    """Each file may name others: Qwen3.5's config ends a document, and its tokenizer a turn."""
    model = _settings(folder / "config.json")
    for config in (model, model.get("text_config"), _settings(folder / "generation_config.json")):
        found = config.get("eos_token_id") if isinstance(config, dict) else None
        tokens = found if isinstance(found, list) else [found]
        yield from (token for token in tokens if isinstance(token, int))
