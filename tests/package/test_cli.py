"""`metalrt demo`, `bench` and `doctor`. `generate` has test_generate.py."""

import functools
import json
import re
import shutil
import subprocess
import sys
import sysconfig

import numpy as np
import pytest

import metalrt
from bridge.build import ROOT
from metalrt import ops, reference
from metalrt._cases import all_cases
from metalrt._cli import bench, forms, main, runs, shapes
from metalrt._cli import doctor as command
from metalrt.models._load import random_network
from tests.metal import standin
from tests.models import checkpoints
from tests.support.processes import run_python

SMALL = ("--prefill", "20", "--decode", "3")


@pytest.fixture
def tiny(monkeypatch):
    """The simulator would take hours over the real shape, which test_install.py runs."""
    monkeypatch.setattr(shapes, "QWEN3_5_0_8B", shapes.TINY)
    monkeypatch.setattr(bench, "_STREAMED", 1 << 18)
    for name, size in {"_WIDTH": 64, "_HEADS": 1, "_TOKENS": 24, "_WINDOWS": ()}.items():
        monkeypatch.setattr(forms, name, size)
    monkeypatch.setattr(runs, "_REPEATS", 1)


@pytest.fixture
def default(dev, monkeypatch):
    monkeypatch.setattr(metalrt, "device", lambda kind=None: dev)


@pytest.mark.usefixtures("tiny", "default")
def test_the_demo_checks_itself_and_reports(dev, capsys):
    assert main(["demo", "--layers", "2", *SMALL]) == 0
    output = capsys.readouterr().out
    assert f"device: {dev.kind} ({dev.name})" in output
    assert f": {dev.architecture}\n" in output
    assert len(re.findall(r"^check: .* matches", output, re.MULTILINE)) == 3
    for phase in ("prefill: 20", "decode: 3"):
        assert re.search(rf"{phase} tokens, [\d.e+]+ ms per token, \d+ tokens/s", output)


def _spoil(monkeypatch, name, when):
    """Negates an op's result, for some shapes of its first argument."""
    true = getattr(ops, name)

    @functools.wraps(true)
    def spoilt(x, *args, **kwargs):
        y = true(x, *args, **kwargs)
        if when(x.shape):
            y.copy_from(-np.array(y))
        return y

    monkeypatch.setattr(ops, name, spoilt)


@pytest.mark.usefixtures("tiny")
@pytest.mark.parametrize("op", ["mlp", "attention", "gdn_layer"])
@pytest.mark.parametrize(("phase", "rows"), [("prefill", 150), ("decode", 1)])
def test_the_demo_fails_on_a_wrong_op(monkeypatch, capsys, op, phase, rows):
    _spoil(monkeypatch, op, lambda shape: shape[1] == rows)
    assert main(["demo", "--layers", "2", *SMALL]) == 1
    assert f"FAILED, {phase} in each kind of layer" in capsys.readouterr().out


@pytest.mark.usefixtures("tiny")
def test_the_demo_fails_when_decode_sees_only_its_last_128_keys(monkeypatch, capsys):
    true = ops.attention

    def short_sighted(q, *args, window, **options):
        return true(q, *args, window=128 if q.shape[1] == 1 else window, **options)

    monkeypatch.setattr(ops, "attention", short_sighted)
    assert main(["demo", "--layers", "2", *SMALL]) == 1
    assert "FAILED, decode in each kind of layer" in capsys.readouterr().out


@pytest.fixture
def wrong_tokens(monkeypatch):
    true = ops.sample
    monkeypatch.setattr(ops, "sample", lambda logits, **rest: true(logits[:, ::-1], **rest))


@pytest.mark.usefixtures("tiny", "wrong_tokens")
def test_the_demo_fails_on_wrong_tokens(capsys):
    assert main(["demo", "--layers", "2", *SMALL]) == 1
    assert "FAILED, the whole model's decoding" in capsys.readouterr().out


@pytest.mark.usefixtures("tiny", "default")
def test_the_bench_report(dev, capsys):
    assert main(["bench", "--json", "--prefill", "20", "--decode", "1"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["device"]["kind"] == dev.kind
    speed = report["decode"]["tokens_per_second"] * report["bytes_per_token"]
    assert report["share_of_bandwidth"] == pytest.approx(speed / report["bandwidth"])
    for phase in (report["prefill"], report["decode"]):
        assert phase["tokens_per_second"] == np.median(phase["runs"]) > 0
        assert sum(kernel["dispatches"] for kernel in phase["kernels"]) >= 2 * 5 + 3
        assert "attention" in " ".join(kernel["name"] for kernel in phase["kernels"])
    assert bool(report["choices"]) == (dev.kind == "metal")
    for choice in report["choices"]:
        if choice["case"].endswith("T = 24") and dev._registry.target.has_matrix:
            assert len({tuple(form["kernels"]) for form in choice["forms"]}) == 2, choice
        if "a token of" in choice["case"] and dev._registry.target.has_matrix:
            attending = [form["kernels"][-2].partition("<")[0] for form in choice["forms"]]
            assert attending == ["attention_vector", "attention_vector", "attention_tiles"]


@pytest.mark.usefixtures("tiny")
def test_the_bench_times_no_prompt_twice(monkeypatch):
    starts = []
    monkeypatch.setattr(bench, "time_prefill", lambda s, ids: starts.append(ids[0]) or 1.0)
    assert main(["bench", "--quantize", "q8_0", *SMALL]) == 0
    assert len(set(starts)) == len(starts) > 1


@pytest.mark.standin
@pytest.mark.usefixtures("tiny")
def test_a_refused_form_spares_the_rest_of_the_report():
    with standin.playing(refuse_shaders=True):
        choices = list(forms.time_choices(metalrt.Device("metal")))
    assert len(choices) == 8
    assert all("did not compile" in form.fault for choice in choices for form in choice.forms)


@pytest.mark.usefixtures("tiny")
def test_the_bench_of_a_checkpoint(capsys):
    assert main(["bench", "-m", str(checkpoints.smollm2("Q4_0")), *SMALL]) == 0
    assert re.search(
        r"Q4_0.gguf, 0.09 GB prefill: 20 tokens, .* decode: 3 tokens, "
        r".* \d+% of the \d+ GB/s measured .* decode, each kernel timed alone: .* 30 attention",
        _text(capsys),
    )


@pytest.mark.usefixtures("default")
def test_the_doctor_checks_every_op(dev, capsys):
    status = main(["doctor", "--device", dev.kind])
    output = capsys.readouterr().out
    assert status == 0, output
    assert f"name: {dev.name}" in output
    public = {name for name in ops.__all__ if name.islower()}
    checked = set(re.findall(r"^ok +(\w+)", output, re.MULTILINE))
    assert checked == public | {
        "advance",
        "astype",
        "block_keys",
        "dynamic_conv",
        "copy",
        "tiny",
    }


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


@pytest.mark.usefixtures("one_case")
def test_the_doctor_compares_a_model_with_the_cpus(monkeypatch, capsys):
    seeds = iter(range(3))
    monkeypatch.setattr(
        command, "random_network", lambda *args, **kw: random_network(*args, **kw, seed=next(seeds))
    )
    assert main(["doctor"]) == 1
    assert re.search("FAILED tiny model .* over the limit", _text(capsys))


@pytest.mark.usefixtures("one_case")
def test_the_doctor_does_not_let_the_cpu_judge_itself(monkeypatch, capsys):
    def mlp(x, gate, up, down, true=ops.mlp, **options):  # wrong in prefill and in decode alike
        return true(x, up, gate, down, **options)

    monkeypatch.setattr(ops, "mlp", mlp)
    assert main(["doctor"]) == 1
    assert re.search("FAILED tiny layers .* over the limit .* ok tiny model", _text(capsys))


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


def test_python_in_an_unbuilt_checkout_says_what_to_run(tmp_path):
    built = shutil.ignore_patterns("*.so", "lib", "include", "shaders", "__pycache__")
    shutil.copytree(ROOT / "metalrt", tmp_path / "metalrt", ignore=built)
    for arguments in (("-c", "import metalrt"), ("-m", "metalrt", "demo")):
        # -S runs no .pth file, so an editable install cannot lend its modules.
        command, env = (
            [sys.executable, "-S", *arguments],
            {"PYTHONPATH": sysconfig.get_path("platlib")},
        )
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 1
        assert "`pip install -e .`" in done.stderr.splitlines()[-1]
