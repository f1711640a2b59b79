import re

import numpy as np
import pytest

import metalrt
from metalrt import ops, reference
from metalrt._cases import all_cases
from metalrt._cli import demo as _demo
from metalrt._cli import doctor as command
from metalrt._cli import main
from tests.metal import standin
from tests.support.instruction_sets import SIMD
from tests.support.processes import environment, run_python

SMALL = ("--layers", "2", "--prefill", "3", "--decode", "2")


def test_the_demo_checks_itself_and_reports(dev):
    """At full size wherever the device is not simulated."""
    full = dev.kind == "cuda" or dev.architecture == SIMD
    output = run_python("-m", "metalrt", "demo", *(() if full else SMALL), env=environment(dev))
    assert f"device: {dev.kind} ({dev.name})" in output
    assert f": {dev.architecture}\n" in output
    for phase in ("prefill", "decode"):
        assert re.search(rf"{phase}: \d+ tokens, [\d.e+]+ ms per token; matches", output)


def test_the_demo_fails_on_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(_demo.reference, "gdn_layer", lambda qkv, z, *_: np.ones(z.shape))
    assert main(["demo", *SMALL]) == 1
    assert "prefill: FAILED" in capsys.readouterr().out


def test_the_doctor_checks_every_op(dev, monkeypatch, capsys):
    monkeypatch.setattr(metalrt, "device", lambda kind: dev)
    status = main(["doctor", "--device", dev.kind])
    output = capsys.readouterr().out
    assert status == 0, output
    assert f"name: {dev.name}" in output
    functions = {name for name in ops.__all__ if name.islower()}
    assert set(re.findall(r"^ok +(\w+)", output, re.MULTILINE)) == functions | {"copy_from"}


@pytest.fixture
def one_case(monkeypatch):
    case = next(case for case in all_cases() if case.op == "gdn_gating")
    monkeypatch.setattr(command, "all_cases", lambda: [case])


@pytest.mark.usefixtures("one_case")
def test_the_doctor_names_a_kernel_that_is_wrong(monkeypatch, capsys):
    true_gating = reference.gdn_gating
    monkeypatch.setattr(reference, "gdn_gating", lambda *args: true_gating(*args)[::-1])
    assert main(["doctor"]) == 1
    assert re.search(r"FAILED gdn_gating.*over the limit.*kernels: gdn_gating", _text(capsys))


def _text(capsys):
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.standin
@pytest.mark.usefixtures("one_case")
@pytest.mark.parametrize(
    ("personality", "words"),
    [
        ("refuse_shaders", r"kernel gdn_gating did not compile: .*error"),
        ("fail_command_buffers", r"FAILED gdn_gating .* kernels: gdn_gating"),
    ],
)
def test_the_doctor_reports_a_failing_gpu(monkeypatch, capsys, personality, words):
    dev = metalrt.Device("metal")
    monkeypatch.setattr(metalrt, "device", lambda kind: dev)
    with standin.playing(**{personality: True}):
        assert main(["doctor"]) == 1
    assert re.search(words, _text(capsys))


@pytest.mark.standin
def test_a_missing_device_is_a_message_and_no_traceback():
    absent = standin.environment(default_device=False, listed_device=False)
    output = run_python("-m", "metalrt", "doctor", "--device", "metal", env=absent, status=1)
    assert "metalrt: no metal device" in output
    assert "Traceback" not in output
