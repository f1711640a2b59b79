"""The tokenizer of a folder as transformers writes it."""

from collections.abc import Iterator, Mapping

import tokenizers

from metalrt.models._text.controls import endings
from metalrt.models._text.files import Files
from metalrt.models._text.tokenizer import Contents, Tokenizer

_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

Settings = Mapping[str, object]


def read(files: Files) -> Tokenizer | None:
    folder = files.folder
    if "tokenizer.json" not in files.contents:
        if files.others:
            raise ValueError(
                f"{folder}: there is a {files.others[0]} but no tokenizer.json; transformers "
                "writes one with AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
            )
        return None
    text = files.text("tokenizer.json")
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library has no exception of its own
        raise ValueError(f"{folder}/tokenizer.json: damaged, or not a tokenizer: {error}") from None
    backend.no_truncation()
    backend.no_padding()

    config = files.settings("tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # an older checkpoint
        config = {**config, **files.settings("special_tokens_map.json")}
    try:
        named, stops = _add_tokens(backend, config)
        templates = _templates(files, config)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{folder}: damaged tokenizer settings: {error!r}") from None
    probe = backend.encode("a")  # with what the file puts before and after a document
    first = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]
    return Tokenizer(
        Contents(folder, backend, templates, named, [*stops, *_end_tokens(files)], first)
    )


def _content(token: object) -> str | None:
    """A token is its text, or an object with that and its flags."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) and content else None


def _add_tokens(
    backend: tokenizers.Tokenizer, config: Settings
) -> tuple[dict[str, str], list[int]]:
    """Adds the tokens that only the config lists. Returns those with names, and the stop tokens."""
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
    added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    stops = [*endings({*added, *controls}), *filter(None, [named.get("eos_token")])]
    backend.add_special_tokens(
        [x for x in (*controls, *stops) if x not in added or not added[x].special]
    )
    return named, [backend.token_to_id(token) or 0 for token in stops]


def _templates(files: Files, config: Settings) -> dict[str, str]:
    """From the first that has any: files of their own, the config, and a processor's JSON file."""
    found = config.get("chat_template")
    if own := [name for name in files.contents if name.endswith(".jinja")]:
        found = {name.partition("/")[2][:-6] or "default": files.text(name) for name in own}
    found = found or files.settings("chat_template.json").get("chat_template") or {}
    if isinstance(found, list):
        found = {entry["name"]: entry["template"] for entry in found}
    named = found if isinstance(found, dict) else {"default": found}
    if not all(isinstance(source, str) for source in named.values()):
        raise TypeError("a chat_template must be a string")
    return {name: str(source) for name, source in named.items()}


def _end_tokens(files: Files) -> Iterator[int]:
    """Each file may name others: Qwen3.5's config ends a document, and its tokenizer a turn."""
    model = files.settings("config.json")
    for config in (model, model.get("text_config"), files.settings("generation_config.json")):
        found = config.get("eos_token_id") if isinstance(config, dict) else None
        tokens = found if isinstance(found, list) else [found]
        yield from (token for token in tokens if type(token) is int and token >= 0)
