"""Finds, in clang's syntax tree of a shader, what C++ allows and Metal does not."""

import re
from typing import NamedTuple

_NODE = re.compile(r"([ |`-]*)(\w+) (0x\w+) ([^']*)(?:'([^']*)'(?::'([^']*)')?)?(.*)")
_LOCATION = re.compile(r"\bcol:(\d+)|(?:<|, |> )([^<>,:]+|<[\w -]+>):(\d+):(\d+)")
_DIRECTIVE = re.compile(r'#line (\d+) "(.*)"')
_SPACE_MACRO = re.compile(r"^#define (\w+) (?:const )?(?:device|threadgroup)$", re.MULTILINE)
_RESERVED = re.compile(
    r"kernel|vertex|fragment|half|bfloat|uchar|ushort|uint|ulong"
    r"|(bool|u?char|u?short|u?int|u?long|half|bfloat|float)[234]"
)
_VARIABLES = ("VarDecl", "ParmVarDecl", "FieldDecl")
_FUNCTIONS = ("FunctionDecl", "CXXMethodDecl", "CXXConstructorDecl", "CXXConversionDecl")
_CASTS = ("CStyleCastExpr", "CXXFunctionalCastExpr", "CXXStaticCastExpr", "CXXReinterpretCastExpr")
_FORBIDDEN = {
    "LambdaExpr": "lambdas",
    "GotoStmt": "goto",
    "CXXNewExpr": "new",
    "CXXDeleteExpr": "delete",
    "GCCAsmStmt": "inline assembly",
}


class Node(NamedTuple):
    kind: str
    address: str
    place: tuple[str, int, int]  # the file, line and column at which it starts
    words: list[str]  # before its type; a declaration's name is the last
    type: str  # as written
    canonical: str
    rest: str
    function: "Node | None"  # the one that it stands in


def _nodes(dump):
    """Reads `-ast-dump`, in which a location leaves out what it shares with the one before."""
    file, line = "", 0
    functions = []  # the enclosing ones, each with its depth
    for match in filter(None, map(_NODE.fullmatch, dump.splitlines())):
        indent, kind, address, head, written, canonical, rest = match.groups("")
        places = []
        for column, name, number, line_column in _LOCATION.findall(head):
            if number:
                file, line = file if name == "line" else name, int(number)
            places.append((file, line, int(column or line_column)))
        while functions and functions[-1][0] >= len(indent):
            functions.pop()
        if not places:
            continue
        function = functions[-1][1] if functions else None
        words = head.split()
        node = Node(kind, address, places[0], words, written, canonical or written, rest, function)
        if kind in _FUNCTIONS:
            functions.append((len(indent), node))
        if not (function and "implicit" in function.words):
            yield node


def _lines_of(code):
    lines, file, number = {}, "", 0
    for text in code.splitlines():
        number += 1
        lines[file, number] = text
        if directive := _DIRECTIVE.match(text):
            file, number = directive[2], int(directive[1]) - 1
    return lines


def _lacks_address_space(node, text, spaces):
    """`thread` and `auto` leave no trace in a type, so they are looked for in the line's `text`."""
    written = node.type.partition("(")[0] if node.kind in _FUNCTIONS else node.type
    outer = re.sub(r"\[.*\]|<.*>", "", written)  # lengths and template arguments may multiply
    if not re.search(r"[*&]", outer) or spaces.search(written) or "implicit" in node.words:
        return False
    before, after = text[: node.place[2] - 1], text[node.place[2] - 1 :]
    return not (
        re.search(r"\bthread\s+$", before) or re.match(r"[\w\s:(<]*\b(thread|auto)\b", after)
    )


def _lacks_this_space(node, lines):
    """From Metal 4.1, which MLX and PyTorch may choose, a plain `this` is not in thread space."""
    if node.kind != "CXXMethodDecl" or "implicit" in node.words or "static" in node.rest.split():
        return False
    file, line, column = node.place
    text = " ".join(lines.get((file, line + step), "") for step in range(8))[column - 1 :]
    signature = re.split(r"[{;]", text)[0]
    return not re.search(r"\)\s*(const\s+)?(thread|device|threadgroup|constant)\b", signature)


def _complaint(node):
    if node.kind in _FORBIDDEN:
        return f"Metal does not support {_FORBIDDEN[node.kind]}"
    if node.kind in _VARIABLES and _RESERVED.fullmatch(node.words[-1]):
        return f"'{node.words[-1]}' is a type or a keyword in Metal, and cannot name a variable"
    if node.kind in _VARIABLES and re.search(r"\blong long\b", node.canonical):
        return "Metal does not support long long"
    if node.kind in _FUNCTIONS and "virtual" in node.rest.split():
        return "Metal does not support virtual functions"
    if node.kind == "VarDecl" and not re.search(r"address_space\([23]\)", node.canonical):
        if node.function is None:
            return "a program-scope variable must be in the constant address space"
        if "static" in node.rest.split():
            return "a variable in a function cannot be static"
    converts = "<FloatingCast>" in node.rest or "<IntegralToFloating>" in node.rest
    implicit = node.kind == "ImplicitCastExpr" and "part_of_explicit_cast" not in node.rest
    if implicit and converts and node.canonical == "__bf16":
        return "nothing converts to bfloat implicitly"
    if node.kind in _CASTS and "<BitCast>" in node.rest and node.canonical.endswith("))"):
        return "this cast converts in Metal but not in the simulator; write it as float4(x)"
    return None


def _recursive(calls):
    """The functions that can reach themselves."""
    for start, callees in calls.items():
        seen, todo = set(), list(callees)
        while todo:
            seen.add(callee := todo.pop())
            todo += calls.get(callee, set()) - seen
        if start in seen:
            yield start


def lint(code, dump):
    """Messages in the form of a compiler's, for `code` whose tree is `dump`."""
    lines = _lines_of(code)
    # clang prints an address space as the outermost macro that stands for it.
    names = ("address_space", "device", "threadgroup", *_SPACE_MACRO.findall(code))
    spaces = re.compile(rf"\b({'|'.join(names)})\b")
    found, judged, calls, places = {}, set(), {}, {}
    for node in _nodes(dump):
        if node.place[:2] not in lines:
            continue
        if complaint := _complaint(node):
            found[node.place] = complaint
        if _lacks_this_space(node, lines):
            found[node.place] = "a member function must name its object's address space"
        # A template comes before its instantiations, in which a plain T may be a pointer.
        typed = node.kind in (*_VARIABLES, *_FUNCTIONS, *_CASTS, "TypedefDecl", "TypeAliasDecl")
        if typed and (node.kind, node.place) not in judged:
            judged.add((node.kind, node.place))
            if _lacks_address_space(node, lines[node.place[:2]], spaces):
                found[node.place] = "a pointer or reference must name its address space"
        if node.function and (callee := re.search(r"\b(?:Function|CXXMethod) (0x\w+)", node.rest)):
            calls.setdefault(node.function.address, set()).add(callee[1])
            places[node.function.address] = node.function.place
    found.update((places[name], "Metal does not support recursion") for name in _recursive(calls))
    return [
        f"{file}:{line}:{column}: error: {text}" for (file, line, column), text in found.items()
    ]
