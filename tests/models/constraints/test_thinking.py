import numpy as np
import pytest

from metalrt.models import Constraint
from metalrt.models._constraint import after_thinking, literal
from tests.models.constraints.support import Probe, record, short, tokenizer_of

SCHEMA, ANSWER = Constraint.json(record(a=short())), '{"a": "b"}'
ANALYSIS = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


def chat(family, constraint=SCHEMA, header=True, **variables):
    tokenizer = tokenizer_of(family)
    prompt = tokenizer.chat([{"role": "user", "content": "Hi"}], **variables)
    return Probe(after_thinking(constraint, tokenizer, prompt, header), tokenizer)


@pytest.mark.parametrize(
    ("family", "variables", "good", "bad"),
    [
        ("smol", {}, [[]], [["<think>", "</think>"], ["\n"]]),
        (
            "qwen3.5",
            {},
            [["So.\n", "</think>", "\n\n"], ["</think>"]],
            [[], ["</think>", "\n", "\n"]],
        ),
        ("qwen3.5", {"enable_thinking": False}, [[]], [["<think>", "</think>"]]),
        (
            "qwen3",
            {},
            [[], ["<think>", "\nSo.", "</think>", "\n"]],
            [["So", "</think>"], ["<think>"]],
        ),
        (
            "spelt",
            {},
            [[], ["<think>", "\nSo.\n", "</think>"]],
            [["<"], ["<think>", "</think", "><"]],
        ),
        (
            "gemma",
            {"enable_thinking": True},
            [[], ["<|channel>thought\nSo.<channel|>"]],
            [["<|channel>"]],
        ),
        ("gemma", {"enable_thinking": False}, [[]], [["<|channel>thought\n<channel|>"]]),
        ("oss", {}, [[FINAL], [ANALYSIS, FINAL]], [[], [ANALYSIS], [ANALYSIS, ANALYSIS, FINAL]]),
    ],
)
def test_a_constraint_binds_after_the_thinking(family, variables, good, bad):
    probe = chat(family, **variables)
    for pieces in good:
        assert probe.passes(*pieces, ANSWER), pieces
        assert not probe.passes(*pieces, "Sure", ANSWER), pieces
        assert not probe.passes(*pieces), pieces
    for pieces in bad:
        assert not probe.passes(*pieces, ANSWER), pieces


def test_a_draft_after_a_drafted_end_of_thinking_is_bound():
    probe = chat("qwen3.5")
    (end, sure), brace = probe.ids("</think>", "Sure"), probe.ids("{")[0]
    thought = probe.ids("Hm") * 300
    rows = probe.rows(thought, [end, sure])
    assert rows[0, end] and rows[0, sure] and rows[1, brace] and not rows[1, sure]
    assert probe.rows([*thought, sure])[0].sum() == probe.size - len(probe.stops)
    assert not probe.rows([end])[0, sure]


def test_a_forced_call_writes_its_own_header():
    tokenizer, header = tokenizer_of("oss"), "<|channel|>commentary to=functions.f<|message|>"
    call = Constraint.grammar(f"start: {literal(tokenizer, header)} /[0-9]/")
    probe = chat("oss", call, header=False)
    assert probe.passes(header, "1") and probe.passes(ANALYSIS, header, "1")
    assert not probe.passes(ANALYSIS, FINAL, "1")


def test_a_function_is_given_the_answer_alone():
    calls = []

    def digits(tokens):
        calls.append(tokens)
        return np.isin(np.arange(probe.size), probe.ids("1", "2"))

    probe = chat("gemma", digits, enable_thinking=True)
    assert probe.allowed("<|channel>") == set(probe.ids("thought")[:1])
    assert probe.allowed("<|channel>thought\nSo.<channel|>", "2") == set(probe.ids("1", "2"))
    assert calls == [[], probe.ids("2")]
