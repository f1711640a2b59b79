"""Constraints as users state them. Each becomes a Lark grammar, which llguidance checks at once."""

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from metalrt._types import constructor_shows
from metalrt.models._extra import models_extra

if TYPE_CHECKING:
    from llguidance import LLParserLimits

# Between the parts of a JSON value: a space or one indented line. With no bound, a model that
# wants to write something else writes white space until it runs out of tokens.
_JSON_OPTIONS = {"x-guidance": {"whitespace_pattern": r" |\n[ \t]{0,32}"}}
# Where an error of llguidance's says that it lies in the grammar.
_PLACE = r"(?s)^at \d+\(\d+\): |\n +\d+ \| start: .*"
# Lark's strings, comments and regexes, which may quote `%json`, and then that directive itself.
_LARK_PART = re.compile(r'"(?:\\.|[^"\\])*"|(?://|#).*|/(?:\\.|[^/\\])+/|(%json\s*)(?=\{)')


@constructor_shows()
class Constraint:
    """A form that the generated text must have. Make one with `json`, `regex` or `grammar`.

    It belongs to no model, and any number of sequences may use it at once. One that is malformed,
    or could be enforced only in part, is a ValueError.
    """

    def __init__(self, _lark: str) -> None:
        self._lark = _lark

    @staticmethod
    def json(schema: Mapping[str, object] | str) -> "Constraint":
        """JSON that is valid under a JSON Schema, with properties in the schema's order."""
        return _checked("Constraint.json", f"start: {json_rule(schema)}")

    @staticmethod
    def regex(pattern: str) -> "Constraint":
        r"""Text that a regular expression matches as a whole. `\d` is an ASCII digit."""
        with models_extra():
            import llguidance
        escaped = llguidance.regex_to_lark(_text("Constraint.regex: pattern", pattern), "d")
        return _checked("Constraint.regex", f"start: /{escaped or '()'}/")

    @staticmethod
    def grammar(lark: str) -> "Constraint":
        """Text that a grammar in llguidance's dialect of Lark derives from its rule `start`.

        `<|name|>` stands for a control token, and `%json {...}` for JSON under a schema.
        """
        lark, at = _text("Constraint.grammar: lark", lark), 0
        while part := _LARK_PART.search(lark, at):
            at = part.end()
            if part[1]:
                schema, end = json.JSONDecoder().raw_decode(lark, at)
                lark = lark[: part.start()] + (rule := json_rule(schema)) + lark[end:]
                at = part.start() + len(rule)
        return _checked("Constraint.grammar", lark)


def json_rule(schema: Mapping[str, object] | str) -> str:
    """Lark for JSON under a schema. A schema's own options, which could loosen it, are replaced."""
    if not isinstance(schema, Mapping | str):
        raise TypeError(f"a schema must be a dict or its JSON, got {type(schema).__name__}")
    try:
        text = schema if isinstance(schema, str) else json.dumps(dict(schema))
        parsed = json.loads(text, object_hook=_enforceable)
    except RecursionError:
        raise ValueError("the schema is nested too deeply") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"a schema must be a JSON object, got {text:.60}")
    return f"%json {json.dumps(parsed | _JSON_OPTIONS, allow_nan=False)}"


def _enforceable(schema: dict[str, object]) -> dict[str, object]:
    """llguidance lets keys that a schema does not list repeat, and counts each repetition."""
    least, required = schema.get("minProperties"), schema.get("required")
    listed = len(required) if isinstance(required, list) else 0
    if isinstance(least, int | float) and least > listed + 1:
        raise ValueError("minProperties cannot be enforced beyond one more than the required keys")
    return schema


def _text(name: str, value: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, got {type(value).__name__}")
    return value


def limits() -> "LLParserLimits":
    """llguidance's own limits, with errors that do not dump the parser's state."""
    from llguidance import LLParserLimits

    return LLParserLimits(verbose_errors=False)


def _checked(maker: str, lark: str) -> Constraint:
    with models_extra():
        from llguidance import LLMatcher
    grammar = LLMatcher.grammar_from_lark(lark)
    _, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=limits())
    # The names of control tokens are checked later, against a model's vocabulary.
    if problems := [message for message in messages if not message.startswith("no tokenizer")]:
        # Only a grammar's author is helped by the place in it.
        problem = problems[0] if "grammar" in maker else re.sub(_PLACE, "", problems[0])
        raise ValueError(f"{maker}: {problem.strip():.400}")
    return Constraint(lark)
