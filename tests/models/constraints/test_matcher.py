import gc
import itertools
import json
import re
import sys
import weakref

import numpy as np
import pytest

from metalrt.models import Constraint
from metalrt.models._constraint import (
    compute_together,
    json_rule,
    literal,
    matcher,
    open_matcher,
    vocabulary,
)
from tests.models.constraints.support import SCHEMAS, Probe, record, short, tokenizer_of, validate
from tests.models.text.support import gguf_tokenizer, size_of

PERSON = Constraint.json(SCHEMAS[0])


@pytest.fixture
def smol():
    return tokenizer_of("smol")


@pytest.mark.parametrize("name", ["smol", "llama-spm", "qwen2"])
def test_random_walks_are_valid_in_either_container(rng, name):
    tokenizer = tokenizer_of(name) if name == "smol" else gguf_tokenizer(name)
    for schema in SCHEMAS:
        probe = Probe(Constraint.json(schema), tokenizer)
        for _ in range(3):
            tokens = probe.walk(rng)
            assert max(tokens) < size_of(tokenizer) and not tokenizer._controls.intersection(tokens)
            validate(b"".join(map(tokenizer._token_bytes, tokens)), schema)


def test_a_regex_matches_the_whole_text(smol, rng):
    pattern = r"(yes|no)/\d{2,3} é\n?"
    probe = Probe(Constraint.regex(pattern), smol)
    assert all(re.fullmatch(pattern, smol.decode(probe.walk(rng)), re.ASCII) for _ in range(10))
    assert Probe(Constraint.regex(""), smol).allowed() == set(smol.stop_tokens)


def test_any_stop_is_allowed_just_where_the_grammar_may_end(smol):
    seven, end = smol.encode("7<|im_end|>", special=True)
    probe = Probe(Constraint.regex("[0-9]{2,3}"), smol, {seven, end})
    assert not {seven, end} & probe.allowed("1")
    assert {seven, end} < probe.allowed("12")
    assert probe.allowed("123") == {seven, end}


def test_without_stops_a_run_ends_where_the_grammar_is_complete(smol):
    probe = Probe(Constraint.regex("[0-9]{2,3}"), smol, ())
    tokens = probe.ids("123")
    assert [probe.matcher.complete(tokens[:n]) for n in range(4)] == [False] * 3 + [True]
    assert probe.rows(tokens[:1], tokens[1:]).any(1).all() and probe.kept == 2
    with pytest.raises(ValueError, match="allows nothing after 3 tokens"):
        probe.rows(tokens)


def test_control_tokens_match_only_by_name():
    tokenizer = tokenizer_of("qwen3")
    anything = Probe(Constraint.regex("(.|\n)*"), tokenizer, ())
    markup = {*tokenizer._controls, *anything.ids("<think>", "<tool_call>")}
    assert not anything.allowed() & {*markup, *range(size_of(tokenizer), anything.size)}

    opener = literal(tokenizer, "<tool_call>\n")
    lark = f"start: {opener} call </tool_call> <|im_end|>\ncall: {json_rule(record(a=short()))}"
    probe = Probe(Constraint.grammar(lark), tokenizer, anything.ids("<|im_end|>"))
    assert probe.passes("<tool_call>", "\n", '{"a": "b"}', "</tool_call>")
    assert not probe.passes("<tool_call>", "\n", '{"a": "b"}')
    with pytest.raises(ValueError, match="unknown special token"):
        Probe(Constraint.grammar("start: <|missing|>"), tokenizer)


@pytest.mark.parametrize("embedded", [False, True])
def test_white_space_in_json_is_bounded(smol, embedded):
    schema = SCHEMAS[0] | {"x-guidance": {"whitespace_flexible": True}}
    lark = f'start: "%json {{"? value // %json {{\nvalue: %json {json.dumps(schema)}'
    probe = Probe(Constraint.grammar(lark) if embedded else Constraint.json(schema), smol)
    for indent in (None, 2, "\t"):
        assert probe.passes(json.dumps({"name": "Ann", "age": 3}, indent=indent))
    for space in " \n\t":
        assert not probe.passes("{", space * 40, '"name": "Ann", "age": 3}')


@pytest.mark.parametrize(
    ("make", "argument", "message"),
    [
        (Constraint.json, {"type": "array", "uniqueItems": True}, "uniqueItems"),
        (Constraint.json, {"not": {"type": "null"}, "x-guidance": {"lenient": True}}, "not"),
        (Constraint.json, {"oneOf": [{"type": "number"}, {"type": "integer"}]}, "oneOf"),
        (Constraint.json, {"items": {"type": "object", "minProperties": 2}}, "minProperties"),
        (Constraint.json, {"type": "integer", "minimum": 3, "maximum": 2}, "Unsatisfiable"),
        (Constraint.json, "[1]", "must be a JSON object"),
        (Constraint.json, "{", "Expecting"),
        (Constraint.regex, "(a", "regex"),
        (Constraint.grammar, "start: missing", "unknown name"),
    ],
)
def test_what_cannot_be_enforced_is_refused_when_it_is_made(make, argument, message):
    with pytest.raises(ValueError, match=message):
        make(argument)


def test_wrong_kinds_are_refused(smol):
    for make in (Constraint.json, Constraint.regex, Constraint.grammar):
        with pytest.raises(TypeError, match="got int"):
            make(3)
    with pytest.raises(TypeError, match="a Constraint or a function, got dict"):
        Probe({"type": "object"}, smol)
    with pytest.raises(ValueError, match="needs a tokenizer"):
        open_matcher(PERSON, lambda: None, 100, frozenset())


@pytest.mark.parametrize(
    "constraint", [PERSON, Constraint.grammar('start: a "!" /[0-9]/\na[max_tokens=6]: /[a-z ]+/')]
)
def test_masks_do_not_depend_on_earlier_calls(smol, rng, constraint):
    probe = Probe(constraint, smol)
    for _ in range(4):
        tokens = Probe(constraint, smol).walk(rng)
        expected = [Probe(constraint, smol).rows(tokens[:n])[0] for n in range(len(tokens) + 1)]
        for _ in range(8):
            first, last = sorted(rng.integers(len(tokens) + 1, size=2))
            wrong = [int(np.argmin(expected[last])), 5] if rng.random() < 0.5 else []
            rows = probe.rows(tokens[:first], tokens[first:last] + wrong)
            np.testing.assert_array_equal(rows[: last - first + 1], expected[first : last + 1])
            assert rows.any(1).all() and probe.kept == len(rows)


def test_computing_masks_together_changes_none_and_leaves_failures_to_fill(smol):
    texts = ['{"', '{"name": "Ann L', '{"name": "Ann", "age": 100}', "wrong"]
    probes = [Probe(PERSON, smol) for _ in texts]
    empty = Probe(Constraint.json({"$ref": "#"}), smol)
    runs = [(probe.matcher, probe.ids(text)) for probe, text in zip(probes, texts, strict=True)]
    for probe in probes[:2]:  # the first mask in a string shows that more costly ones may follow
        probe.allowed('{"name": "')
    compute_together([*runs, (empty.matcher, [])])
    for probe, text in zip(probes, texts[:3], strict=False):
        assert probe.allowed(text) == Probe(PERSON, smol).allowed(text)
    for probe, text in ((probes[3], "wrong"), (empty, "")):
        with pytest.raises(ValueError, match=r"allows nothing|no token fits"):
            probe.allowed(text)


@pytest.mark.parametrize("limit", [{}, {"maxLength": 14}])
def test_threads_are_woken_only_near_a_limit(smol, monkeypatch, limit):
    woken, executor = [], matcher._executor
    monkeypatch.setattr(matcher, "_executor", lambda pid: woken.append(pid) or executor(pid))
    constraint = Constraint.json({"type": "string"} | limit)
    probes = [Probe(constraint, smol) for _ in range(3)]
    tokens = probes[0].ids('"', *" a" * 6)
    for length in range(len(tokens) + 1):
        compute_together([(probe.matcher, tokens[:length]) for probe in probes])
        expected = Probe(constraint, smol).rows(tokens[:length])
        assert all((probe.rows(tokens[:length]) == expected).all() for probe in probes)
    assert len(woken) == 12 if limit else len(woken) <= 2


def test_an_interruption_at_any_line_is_raised_and_does_no_harm(smol, capfd):
    probe = Probe(PERSON, smol)
    tokens, other = probe.ids('{"name": "Ann Lee"'), probe.ids('{"name": "Bob')
    expected = probe.rows(tokens[:1], tokens[1:])

    def interrupt(frame, event, _):
        ours = "_constraint" in frame.f_code.co_filename
        if ours and event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return interrupt if ours else None

    line = -1
    while True:
        line += 1
        probe.rows(other)
        lines, before = itertools.count(), sys.gettrace()
        sys.settrace(interrupt)
        try:
            probe.rows(tokens[:1], tokens[1:])
        except KeyboardInterrupt:
            pass
        else:
            break
        finally:
            sys.settrace(before)
        np.testing.assert_array_equal(probe.rows(tokens[:1], tokens[1:]), expected)
    assert next(lines) == line > 100
    assert not capfd.readouterr().err


def test_a_function_sees_only_tokens_that_it_allowed():
    calls = []

    def rising(tokens):
        calls.append(tokens)
        return np.arange(40) > max(tokens, default=30)

    masks = np.zeros((5, 2), np.int32)
    matcher = open_matcher(rising, lambda: 1 / 0, 40, frozenset())
    assert matcher.fill([33], [37, 2, 38], masks) == 5
    assert masks[:2].tolist() == [[0, 0b11111100], [0, 0b11000000]] and masks[2:].all()
    assert calls == [[33], [33, 37]]
    assert matcher.fill([33], [39], masks) == 1
    with pytest.raises(ValueError, match="allows nothing"):
        matcher.fill([39], [], masks)
    for result in (np.ones(39, bool), np.ones(40), None):
        with pytest.raises(ValueError, match=r"must return bool \[40\]"):
            open_matcher(lambda _, x=result: x, lambda: None, 40, frozenset()).fill([], [], masks)


def test_a_vocabulary_is_built_once_and_freed_with_its_tokenizer():
    tokenizer = tokenizer_of.__wrapped__("smol")
    Probe(PERSON, tokenizer)
    built = weakref.ref(vocabulary._built[tokenizer])
    Probe(Constraint.regex("a"), tokenizer, stops=())
    assert built() is vocabulary._built[tokenizer]
    del tokenizer
    gc.collect()
    assert built() is None
