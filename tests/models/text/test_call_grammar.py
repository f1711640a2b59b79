"""Whatever a grammar of calls allows, the parser reads as a call that fits its schema."""

import random
import re

import jsonschema
import numpy as np
import pytest

from metalrt import models
from metalrt.models._constraint import open_matcher
from metalrt.models._text.call_grammar import answer_constraint
from metalrt.models._text.parser import parser_for
from tests.models.text.support import size_of
from tests.server.support import FAMILIES, reciter

NODE = {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}, "é 1": {"type": "boolean"}}
SCHEMA = {
    "type": "object",
    "properties": {
        "any": {},
        "list": {"type": "array", "items": {"type": ["integer", "string"]}},
        "mixed": {"enum": ["a", 1, None]},
        "node": {"$ref": "#/$defs/node"},
        "number": {"type": "integer", "minimum": 1, "maximum": 9},
        "size": {"anyOf": [{"$ref": "#/$defs/size"}, {"type": "null"}]},
        "text": {"type": "string"},
        "word": {"const": "1"},
        "zero": {"const": 0},
    },
    "required": ["number"],
    "$defs": {
        "node": {"type": "object", "properties": NODE, "additionalProperties": False},
        "size": {"type": "string", "enum": ["s", "m"]},
    },
}
TOOLS = {"f": SCHEMA, "g": {"type": "object", "properties": {}}}


def _random_answer(tokenizer, constraint, rng):
    """Takes any allowed token, but often the next that would end a string, or the answer."""
    stops, size, tokens = frozenset(tokenizer.stop_tokens), size_of(tokenizer), []
    matcher = open_matcher(constraint, lambda: tokenizer, size, stops)
    masks, waiting = np.zeros((1, -(-size // 32)), np.int32), []
    ends = ["\n</parameter>\n", '<|"|>', '"', "]", "}", ":", ","]
    while not matcher.complete(tokens):
        matcher.fill(tokens, [], masks)
        allowed = np.flatnonzero(np.unpackbits(masks.view(np.uint8), bitorder="little")).tolist()
        if stops.intersection(allowed):
            break
        waiting = waiting or tokenizer.encode(rng.choice(ends), special=True) * (rng.random() < 0.5)
        if waiting and waiting[0] in allowed:
            tokens.append(waiting.pop(0))
        else:
            tokens.append(rng.choice(allowed))
            waiting = []
    return tokenizer.decode(tokens)


@pytest.mark.parametrize("family", FAMILIES)
def test_random_calls_are_read_back_and_fit(family, tmp_path):
    tokenizer, rng = models.load_tokenizer(reciter(tmp_path, family, "Hi")), random.Random(0)
    prompt = tokenizer.encode("<|start|>assistant" if family == "harmony" else "x", special=True)
    constraint, keys = answer_constraint(tokenizer, prompt, TOOLS, None, True), set()
    for _ in range(40):
        # The grammar alone, without the free reasoning that may come first.
        text = _random_answer(tokenizer, getattr(constraint, "constraint", constraint), rng)
        text = re.sub(r"(?<=\d)[eE][+]?\d{3,}", "", text)  # beyond a float's range
        parser = parser_for(tokenizer, prompt, [{"name": k, "parameters": TOOLS[k]} for k in TOOLS])
        call, *rest = parser.push(text) + parser.finish()
        assert hasattr(call, "arguments") and not rest, text
        jsonschema.validate(call.arguments, TOOLS[call.name])
        keys |= call.arguments.keys()
    assert len(keys) > 6
