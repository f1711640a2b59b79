"""The package, installed as a user would install it, runs outside the checkout."""

import functools
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from bridge.build import ROOT
from tests.models import checkpoints
from tests.server.support import anthropic_answers, openai_answers, server_process
from tests.support.instruction_sets import SIMD

pytestmark = pytest.mark.slow


def run(*command, folder, status=0):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if shutil.which("ccache"):  # the library's kernels take most of a build
        variables.setdefault("CC", f"ccache {sysconfig.get_config_var('CC')}")
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == status, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout + done.stderr


@pytest.fixture
def clone(tmp_path):
    """A repository of the working tree's files, with nothing built."""
    listing = ("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in run(*listing, folder=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "clone" / name)
    identity = ("-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), (*identity, "commit", "--no-verify", "-m", "Test")):
        run("git", *command, folder=tmp_path / "clone")
    return tmp_path / "clone"


def install(requirement, home):
    """The new environment gets only the dependencies that the package declares."""
    python = home / "venv" / "bin" / "python"
    if not python.exists():
        venv.create(home / "venv")
    pip = (sys.executable, "-m", "pip", "--python", python)
    run(*pip, "install", "--no-compile", requirement, folder=home)
    where = run(python, "-c", "import metalrt; print(metalrt.__file__)", folder=home)
    assert where.startswith(str(home / "venv"))
    return functools.partial(run, home / "venv" / "bin" / "metalrt", folder=home)


def check_answers(metalrt):
    for model in ((), ("--model", checkpoints.smollm2("Q4_K_M"))):
        output = metalrt("generate", "What is the capital of France?", *model)
        assert "Paris" in output and f"on cpu ({SIMD})" in output
        # An answer that was cut short has one more line, which says why.
        assert re.search(r"answer: \d+ tokens, [\d.]+ tokens/s]$", output)


def check_serves(home):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [home / "venv" / "bin" / "metalrt", "serve"]
    question = [{"role": "user", "content": "What is the capital of France?"}]
    with server_process(command, cwd=home, env=variables) as (_, served, _):
        for answer in openai_answers(served, question, max_tokens=16):
            assert "Paris" in answer.choices[0].message.content
        for answer in anthropic_answers(served, question, max_tokens=16):
            assert "Paris" in answer.content[0].text


def test_a_wheel_built_from_the_sdist(clone, tmp_path):
    # With no format named, `build` makes the sdist, and then the wheel from it.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, folder=clone)
    (wheel,) = tmp_path.glob("metalrt-*.whl")
    shaders = {
        f"metalrt/{path.relative_to(clone)}"
        for path in clone.glob("shaders/**/*")
        if path.is_file()
    }
    with zipfile.ZipFile(wheel) as archive:
        assert shaders and shaders <= set(archive.namelist())
    shutil.rmtree(clone)

    metalrt = install(wheel, tmp_path)
    assert SIMD in metalrt("demo", "--prefill=64", "--decode=16")
    small = ("--prefill=8", "--decode=2")
    assert "tokens/s" in metalrt("bench", checkpoints.smollm2("Q4_K_M"), *small)
    (line,) = metalrt("generate", "Hello", status=1).splitlines()
    assert "metalrt[models]" in line
    check_answers(install(f"{wheel}[models]", tmp_path))
    (line,) = metalrt("serve", status=1).splitlines()
    assert "metalrt[serve]" in line
    install(f"{wheel}[serve]", tmp_path)
    check_serves(tmp_path)


def test_a_git_url(clone, tmp_path):
    metalrt = install(f"metalrt[models] @ git+{clone.as_uri()}", tmp_path)
    shutil.rmtree(clone)
    check_answers(metalrt)
