import functools
import json
import tempfile
from pathlib import Path

import numpy as np

from metalrt import models
from metalrt.models._constraint import open_matcher
from tests.models.text.support import size_of, smol_folder, template

PADDING = 39  # ids that a model has beyond its tokenizer's
# A template, the control tokens that it needs, and the tokens that are only added.
FAMILIES = {
    "smol": (None, [], []),
    "qwen3": ("Qwen-Qwen3-0.6B", [], ["<think>", "</think>", "<tool_call>", "</tool_call>"]),
    "qwen3.5": ("Qwen3.5-4B", [], ["<think>", "</think>"]),
    "spelt": ("Qwen-Qwen3-0.6B", [], []),
    "gemma": ("google-gemma-4-31B-it", ["<|channel>", "<channel|>", "<|turn>", "<turn|>"], []),
    "oss": (
        "openai-gpt-oss-120b",
        [f"<|{name}|>" for name in ("start", "end", "channel", "message", "call", "return")],
        [],
    ),
}


@functools.cache
def tokenizer_of(family):
    """SmolLM2's vocabulary, with another family's template and markup."""
    import tokenizers

    name, controls, added = FAMILIES[family]
    with tempfile.TemporaryDirectory() as folder:
        smol_folder(Path(folder), **{"chat_template": template(name)} if name else {})
        backend = tokenizers.Tokenizer.from_file(path := f"{folder}/tokenizer.json")
        backend.add_special_tokens(controls)
        backend.add_tokens(added)
        backend.save(path)
        return models.load_tokenizer(folder)


class Probe:
    """A matcher, asked in text and answering in sets of tokens."""

    def __init__(self, constraint, tokenizer, stops=None):
        self.tokenizer, self.size = tokenizer, size_of(tokenizer) + PADDING
        self.stops = frozenset(tokenizer.stop_tokens if stops is None else stops)
        self.matcher = open_matcher(constraint, lambda: tokenizer, self.size, self.stops)

    def ids(self, *pieces):
        return [t for piece in pieces for t in self.tokenizer.encode(piece, special=True)]

    def rows(self, generated, drafts=()):
        """bool [drafts + 1, vocabulary]."""
        masks = np.zeros((len(drafts) + 1, -(-self.size // 32)), np.int32)
        self.kept = self.matcher.fill(list(generated), list(drafts), masks)
        return np.unpackbits(masks.view(np.uint8), 1, self.size, "little").astype(bool)

    def allowed(self, *pieces):
        return set(np.flatnonzero(self.rows(self.ids(*pieces))[0]).tolist())

    def passes(self, *pieces):
        """Whether each token is allowed in turn, and then a stop. All are given as drafts."""
        tokens = [*self.ids(*pieces), min(self.stops)]
        return bool(self.rows([], tokens[:-1])[range(len(tokens)), tokens].all())

    def walk(self, rng, limit=400):
        """The tokens of a random answer. It favours those that close something, so that it ends."""
        closers, tokens = [*self.stops, *self.ids('"', "]", "}", ",")], []
        while len(tokens) < limit:
            (row,) = self.rows(tokens)
            closing = [token for token in closers if row[token]]
            token = int(rng.choice(closing if closing and rng.random() < 0.4 else row.nonzero()[0]))
            if token in self.stops:
                return tokens
            tokens.append(token)
        raise AssertionError(f"no end to {self.tokenizer.decode(tokens)!r}")


def record(**properties):
    fixed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **fixed}


def short(length=12):
    return {"type": "string", "maxLength": length}


_DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    record(name=short(), age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(mood={"enum": ["happy", "triste 😢", 'a "quote"', None, 3.5]}, sure={"type": "boolean"}),
    {"type": "array", "items": _DIGIT, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [short(4), {"type": "null"}], "items": False, "minItems": 2},
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(day={"type": "string", "format": "date"}, host={"type": "string", "format": "ipv4"}),
    {"anyOf": [record(ok={"const": True}, value=_DIGIT), record(error=short(8))]},
    {"type": "integer", "exclusiveMinimum": -50, "maximum": 700, "multipleOf": 7},
    record(city={"$ref": "#/$defs/c"}) | {"$defs": {"c": record(name=short() | {"minLength": 3})}},
    record(a=short(5), b=_DIGIT, c={"const": "<|im_end|> cafe\u0301"}) | {"required": ["c"]},
]


def validate(text, schema):
    import jsonschema

    jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
