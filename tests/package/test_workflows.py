import subprocess

import pytest

from bridge.build import ROOT
from scripts import fetch

pytestmark = pytest.mark.linux

WORKFLOWS = sorted((ROOT / ".github" / "workflows").glob("*.yml"))


def actionlint(*paths):
    return subprocess.run([fetch.actionlint(), *paths], capture_output=True, text=True)


def test_the_workflows_pass_actionlint():
    done = actionlint(*WORKFLOWS)
    assert WORKFLOWS and done.returncode == 0, done.stdout + done.stderr


def test_actionlint_finds_a_planted_mistake(tmp_path):
    planted = tmp_path / "planted.yml"
    planted.write_text(WORKFLOWS[0].read_text().replace("macos-15", "macos-1.5"))
    assert 'label "macos-1.5" is unknown' in actionlint(planted).stdout
