import contextlib
import re
import sys
from pathlib import Path

import pytest

from tests.server.support import server_process
from tests.support.extras import named_in, run_with

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def _name(page):
    return page.name


@pytest.mark.parametrize("page", [p for p in PAGES if _BLOCK.search(p.read_text())], ids=_name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, code = page.read_text(), ""
    for block in _BLOCK.finditer(text):  # on the page's own lines, which errors then give
        code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
    with contextlib.ExitStack() as stack:
        if "127.0.0.1:8080" in code:  # a client of the server, which gets a free port instead
            command = [sys.executable, "-m", "metalrt", "serve", "--device=cpu", "--context=256"]
            _, served, _ = stack.enter_context(server_process(command))
            code = code.replace("127.0.0.1:8080", f"127.0.0.1:{served.port}")
        Path(f"{page.name}.py").write_text(code)
        run_with(named_in(text), f"{page.name}.py")


def test_code_finds_only_the_extras_that_its_text_names():
    code = "from importlib.util import find_spec as f; print(*map(bool, map(f, {})))"
    probe = ("-c", code.format(["ml_dtypes", "tokenizers", "torch", "pytest"]))
    assert run_with(named_in("It needs no extra."), *probe) == "True False False False\n"
    assert run_with(named_in("It needs the `models`\nextra."), *probe) == "True True False False\n"


def test_some_test_runs_each_example_as_a_user_would():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    run = set(re.findall(r'run_example\(\s*"(.+?)"', tests))
    assert run == {path.name for path in ROOT.glob("examples/*.py")}


def _anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=_name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in _anchors(target), link


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
