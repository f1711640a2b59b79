"""The package, installed as a user would install it, runs outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from bridge.build import ROOT
from tests.support.instruction_sets import SIMD

pytestmark = pytest.mark.slow


def run(*command, folder):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if shutil.which("ccache"):  # the library's kernels take most of a build
        variables.setdefault("CC", f"ccache {sysconfig.get_config_var('CC')}")
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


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


def install_and_run_demo(requirement, clone):
    """The new environment gets only the dependencies that the package declares."""
    home = clone.parent
    venv.create(home / "venv")
    python = home / "venv" / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", requirement, folder=home)
    shutil.rmtree(clone)

    where = run(python, "-c", "import metalrt; print(metalrt.__file__)", folder=home)
    assert where.startswith(str(home / "venv"))
    assert SIMD in run(home / "venv" / "bin" / "metalrt", "demo", folder=home)


def test_a_wheel_built_from_the_sdist(clone, tmp_path):
    # With no format named, `build` makes the sdist, and then the wheel from it.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, folder=clone)
    (wheel,) = tmp_path.glob("metalrt-*.whl")
    install_and_run_demo(wheel, clone)


def test_a_git_url(clone):
    install_and_run_demo(f"git+{clone.as_uri()}", clone)
