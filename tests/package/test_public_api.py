"""The public surface, as public_api.txt lists it.

A program that follows the manual keeps working, unless CHANGELOG.md gives the upgrade step. So
whoever removes or changes a line of that list checks whether it needs an entry there.
"""

import importlib
import inspect
import re
from pathlib import Path

import metalrt
from metalrt import _cli, ops, reference
from metalrt._core.graph import Ticket
from metalrt._device import Counters
from metalrt.models._decoding.engine import Stats

MODULES = (
    "",
    ".ops",
    ".reference",
    ".models",
    ".models.layers",
    ".integrations.transformers",
    ".integrations.mlx",
)
PACKAGE = Path(metalrt.__file__).parent


def _parameters(function):
    signature = inspect.signature(function)
    kept = [p for p in signature.parameters.values() if not p.name.startswith("_")]
    bare = [parameter.replace(annotation=parameter.empty) for parameter in kept]
    return str(inspect.Signature(bare))


def _describe(name, value):
    if not inspect.isclass(value):
        yield name + (_parameters(value) if inspect.isfunction(value) else "")
        return
    constructed = "__init__" in vars(value) and inspect.isfunction(value.__init__)
    yield name + (_parameters(value) if constructed else "")
    ours = [base for base in value.__mro__ if base.__module__.startswith("metalrt")]
    for member, attribute in {k: v for base in ours[::-1] for k, v in vars(base).items()}.items():
        if not member.startswith("_"):
            yield from _describe(f"{name}.{member}", attribute if callable(attribute) else None)


def _is_released(line):
    """Of the members of the layers, only those that their page names are."""
    member = re.match(r"metalrt\.models\.layers\.\w+\.(\w+)", line)
    page = Path(__file__).parents[2].joinpath("docs/own-architecture.md").read_text()
    return not member or bool(re.search(rf"[.`]{member[1]}[(`]", page))


def surface():
    for suffix in MODULES:
        module = importlib.import_module(f"metalrt{suffix}")
        for name in module.__all__:
            lines = _describe(f"{module.__name__}.{name}", getattr(module, name))
            yield from filter(_is_released, lines)
    for returned in (Counters, Stats, Ticket, metalrt.Encoder, metalrt.Library, metalrt.Pipeline):
        yield from _describe(f"<{returned.__name__}>", returned)
    for command, parser in _cli._parser()._subparsers._group_actions[0].choices.items():
        yield from (f"metalrt {command} {flag}" for flag in parser._option_string_actions)
    yield from re.findall(
        r"MRT_API [^;(]*?(mrt_\w+)\(", (PACKAGE / "include/metalrt.h").read_text()
    )


def test_the_surface_is_the_listed_one():
    listed = Path(__file__).parents[1].joinpath("public_api.txt").read_text().splitlines()
    assert sorted(surface()) == listed


def test_no_other_module_looks_public():
    modules = [path.relative_to(PACKAGE).with_suffix("") for path in PACKAGE.rglob("*.py")]
    names = {".".join(path.parts).removesuffix("__init__").rstrip(".") for path in modules}
    public = {name for name in names if not re.search(r"(^|\.)_", name)}
    assert public == {"integrations", *(suffix.lstrip(".") for suffix in MODULES)}


def test_each_op_has_a_twin_with_the_same_arguments():
    for name in filter(str.islower, ops.__all__):
        assert _parameters(getattr(reference, name)) == _parameters(getattr(ops, name)), name


def test_the_reference_has_a_docstring_for_every_function_and_class():
    modules = [importlib.import_module(f"metalrt{suffix}") for suffix in MODULES]
    values = [getattr(module, name) for module in modules for name in module.__all__]
    for kind in filter(inspect.isclass, list(values)):
        values += [x for name, x in vars(kind).items() if callable(x) and not name.startswith("_")]
    assert [value for value in values if not inspect.getdoc(value)] == []


def test_no_class_shows_a_private_constructor():
    modules = [importlib.import_module(f"metalrt{suffix}") for suffix in MODULES]
    for value in (getattr(module, name) for module in modules for name in module.__all__):
        if inspect.isclass(value) and inspect.isfunction(value.__init__):
            assert not [x for x in inspect.signature(value).parameters if x.startswith("_")], value
