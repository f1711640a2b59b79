"""examples/serve.py, on SmolLM2."""

import re
import runpy

from bridge.build import ROOT
from tests.support.extras import run_example


def test_batched_speculative_answers_are_those_of_each_request_alone():
    prompts = runpy.run_path(ROOT / "examples" / "serve.py")["PROMPTS"][:3]

    def run(*flags):
        output = run_example("serve.py", *prompts, "--tokens=16", *flags)
        report = re.search(r"^.*?(\d+) rounds; (\d+) of", output, re.MULTILINE)
        answers = re.split("^> ", output[: report.start()], flags=re.MULTILINE)[1:]
        return sorted(answers), int(report[1]), int(report[2])

    answers, rounds, accepted = run("--sequences=2")
    alone, plain_rounds, _ = run("--sequences=1", "--draft=none")
    assert answers == alone and len(answers) == 3 and "Paris" in answers[-1]
    assert accepted > 0 and rounds < plain_rounds - accepted
