"""Three descriptions of Metal's interface: the stand-in's, Apple's metal-cpp, and PyObjC's."""

import dataclasses
import json
import re
import subprocess

from scripts import fetch
from tests.metal.standin import toolchain

_SPELLINGS = {
    "BOOL": "bool",
    "CFTimeInterval": "double",
    "MTLGPUAddress": "uint64_t",
    "ObjectType": "id",
    "_Object*": "id",
}
_SPELLINGS |= {"UInteger": "NSUInteger", "_Class*": "instancetype", "Error**": "NSError**"}
_SPELLINGS["MTLAutoreleasedComputePipelineReflection*"] = "MTLComputePipelineReflection**"


@dataclasses.dataclass
class Interface:
    methods: dict = dataclasses.field(default_factory=dict)  # (owner, selector): result, arguments
    bases: dict = dataclasses.field(default_factory=dict)
    enums: dict = dataclasses.field(default_factory=dict)  # type: its integer type
    constants: dict = dataclasses.field(default_factory=dict)  # name: type
    values: dict = dataclasses.field(default_factory=dict)
    functions: dict = dataclasses.field(default_factory=dict)


def _plain(written):
    """One spelling for a type of either language. Blocks are not told apart."""
    if "^" in written or "Handler" in written:
        return "block"
    text = re.sub(r"\b(const|class|__autoreleasing|__strong)\b|::|\s", "", written)
    text = re.sub(r"<.*>\*", "*", text) if text.startswith("NSArray") else text
    text = re.sub(r"id<(\w+)>", r"\1*", text)
    return _SPELLINGS.get(text, text)


def _children(node, kind):
    return [child for child in node.get("inner", ()) if child["kind"] == kind]


def _signature(node, result):
    arguments = [child["type"]["qualType"] for child in _children(node, "ParmVarDecl")]
    return tuple(map(_plain, (result, *arguments)))


def _value(node):
    return int(node["value"]) if "value" in node else _value(node["inner"][0])


def read_standin(include):
    """What the headers in a folder declare, as clang reads them."""
    command = [toolchain.CLANG, "--target=arm64-apple-macos14", "-fobjc-arc", f"-I{include}"]
    command += ["-ffreestanding", "-U__APPLE__", "-w"]  # no SDK is needed
    command += ["-fsyntax-only", "-Xclang", "-ast-dump=json", "-xobjective-c"]
    tree = json.loads(subprocess.check_output([*command, include / "Metal" / "Metal.h"]))
    found = Interface()
    for node in tree["inner"]:
        name = node.get("name", "")
        if not name.startswith(("MTL", "NS")):
            continue
        for method in _children(node, "ObjCMethodDecl"):
            result = method["returnType"]["qualType"]
            found.methods[name, method["name"]] = _signature(method, result)
        for base in node.get("protocols", ()):
            if base["name"] != "NSObject":
                found.bases[name] = base["name"]
        for constant in _children(node, "EnumConstantDecl"):
            found.enums[name] = node["fixedUnderlyingType"]["qualType"]
            found.constants[constant["name"]] = name
            found.values[constant["name"]] = _value(constant)
        if node["kind"] == "FunctionDecl" and not node.get("inline"):
            found.functions[name] = _signature(node, node["type"]["qualType"].partition("(")[0])
    return found


_METHOD = re.compile(r"_INLINE (.+?) (MTL|NS)::(\w+)::(\w+)\((.*)\)(?: const)?\n\{\n((?:.+\n)*?)\}")
_BASE = re.compile(r"^class (\w+) : public NS::\w+<\w+, (\w+)>", re.MULTILINE)
_ENUM = re.compile(r"_(MTL|NS)_(?:ENUM|OPTIONS)\((.+?), (\w+)\)\s*\{(.*?)\}", re.DOTALL)
_FUNCTION = re.compile(r'^extern "C" (.+?) (MTL\w+)\(\);', re.MULTILINE)


def _cpp_types(arguments):
    items = re.sub(r"\(\^\w*\)\(.*?\)", "^ block", arguments).split(",") if arguments else []
    return [re.sub(r"\w+$", "", item) for item in items]


def _in_namespace(prefix, written):
    plain = _plain(written)
    return prefix + plain if re.match(r"(?!MTL|NS|SEL)[A-Z]", plain) else plain


def read_metal_cpp():
    paths = sorted(fetch.metal_cpp().glob("*/*.hpp"))
    text = "\n".join(path.read_text() for path in paths if not path.name.startswith("MTL4"))
    selectors = dict(re.findall(r'PRIVATE_DEF_SEL\((\w+),\s*"(.+?)"\)', text))
    found = Interface()
    for result, prefix, owner, _, arguments, body in _METHOD.findall(text):
        if sent := re.search(r"PRIVATE_SEL\((\w+)\)", body):
            types = tuple(_in_namespace(prefix, t) for t in (result, *_cpp_types(arguments)))
            found.methods.setdefault((prefix + owner, selectors.get(sent[1])), types)
    found.bases = {f"MTL{name}": f"MTL{base}" for name, base in _BASE.findall(text)}
    for prefix, integer, name, body in _ENUM.findall(text):
        found.enums[prefix + name] = _plain(integer)
        found.constants |= {prefix + item: prefix + name for item in re.findall(r"(\w+) =", body)}
    found.functions = {name: (_plain(result),) for result, name in _FUNCTION.findall(text)}
    # C++ spells out the receiver of NSObject's own methods, and the class that init returns.
    for (owner, selector), (result, *arguments) in found.methods.items():
        if result == f"{owner}*" and str(selector).startswith("init"):
            found.methods[owner, selector] = ("instancetype", *arguments)
        if owner == "NSObject" and selector in ("alloc", "respondsToSelector:"):
            found.methods[owner, selector] = (result, *arguments[1:])
    return found


def read_pyobjc_values():
    text = "".join(path.read_text() for path in fetch.pyobjc_metadata())
    return {name: int(value) for name, value in re.findall(r"\$(\w+)@(-?\d+)(?=\$)", text)}


def differences(ours, apple):
    """Each of our declarations that Apple's does not confirm."""
    return [
        f"{key}: the stand-in has {declared}, and Apple {theirs.get(key)}"
        for field in dataclasses.fields(Interface)
        for theirs in [getattr(apple, field.name)]
        for key, declared in getattr(ours, field.name).items()
        if theirs.get(key) != declared
    ]
