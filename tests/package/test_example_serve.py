"""examples/serve.py, on SmolLM2."""

import importlib
import re

from bridge.build import ROOT


def test_batched_speculative_answers_are_those_of_each_request_alone(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    serve = importlib.import_module("serve")

    def run(*flags):
        serve.main([*serve.PROMPTS[:3], "--tokens=16", *flags])
        out, err = capsys.readouterr()
        rounds, accepted = re.search(r"(\d+) rounds; (\d+) of", err).groups()
        return sorted(re.split("^> ", out, flags=re.MULTILINE)[1:]), int(rounds), int(accepted)

    answers, rounds, accepted = run("--sequences=2")
    alone, plain_rounds, _ = run("--sequences=1", "--draft=none")
    assert answers == alone and len(answers) == 3 and "Paris" in answers[-1]
    assert accepted > 0 and rounds < plain_rounds - accepted
