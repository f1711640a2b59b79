"""Imports point down the layers of docs/architecture.md, and only a family names its ops."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "metalrt"
# From the bottom. A module may import those of its own layer, and those before it.
LAYERS = (
    "_errors _dtypes _types",
    "_shading",
    "_plan",
    "_core",
    "_op _batch _registry _transfer _device",
    "ops",
    "reference",
    "_cases",
    "models integrations",
    "_server",
    "_cli __main__",
)
RANKS = {name: rank for rank, layer in enumerate(LAYERS) for name in layer.split()}
# Inside a function: an op on NumPy arrays opens the CPU device.
UPWARD = {("_core", "_device")}
SOURCES = sorted(path for kind in ("py", "pyx") for path in PACKAGE.rglob(f"*.{kind}"))


def _imports(path):
    """The names from the package's top level on, as lists of parts."""
    lines = path.read_text().splitlines()
    if path.suffix == ".pyx":
        starts = ("from metalrt", "import metalrt")
        lines = [line.strip() for line in lines if line.strip().startswith(starts)]
        lines = [line.replace("cimport", "import").replace("(", "_") for line in lines]
    for node in ast.walk(ast.parse("\n".join(lines))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".").split(".")
                if parts[0] == "metalrt" and parts[1:] and parts[1] in RANKS:
                    yield parts[1:]


def _layer(path):
    # The doctor's cases call the ops as a user does.
    is_cases = path.stem.endswith("cases")
    return "_cases" if is_cases else path.relative_to(PACKAGE).parts[0].partition(".")[0]


@pytest.mark.parametrize("layer", RANKS)
def test_imports_point_down(layer):
    wrong = [
        (str(path.relative_to(PACKAGE)), ".".join(parts))
        for path in SOURCES
        if _layer(path) == layer
        for parts in _imports(path)
        if RANKS[parts[0]] > RANKS[layer] and (layer, parts[0]) not in UPWARD
    ]
    assert wrong == []


def test_every_module_has_a_layer():
    assert {_layer(path) for path in SOURCES} == {*RANKS, "__init__"}


def test_a_family_has_one_name_in_every_language():
    root = PACKAGE.parent
    places = ("shaders/*/", "bridge/cpu/kernels/*/", "tests/ops/*/", "metalrt/ops/_*/")
    found = [{path.name.strip("_") for path in root.glob(p) if path.is_dir()} for p in places]
    families = [names - {"common", "runtime", "shared", "pycache"} for names in found]
    assert families == [families[0]] * len(places)
