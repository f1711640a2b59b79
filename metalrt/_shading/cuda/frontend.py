"""Turns a subset of the Metal Shading Language into C++, for NVRTC and for the simulator.

Each `kernel` function becomes an ordinary one, for which the target writes a wrapper. Address
spaces are dropped from pointers and references, and the includes of Metal's headers are removed.
The target's prelude supplies namespace `metal`, and these macros:

    MSL_ENTRY                     stands before `void name(...)` of a kernel function
    MSL_CONSTANT                  stands for `constant` on a program-scope variable; implies const
    MSL_SHARED                    stands for `threadgroup` on a variable
    MSL_SHARED_DECLARED(i, name)  follows that declaration, in the kernel function `entries[i]`

The source is not preprocessed, so a kernel function's signature cannot come from a macro.
"""

import re
from typing import NamedTuple

from metalrt._shading.cuda.tokens import Tokens

SLOTS = 31

_INDEX = "(threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z))"
# The attributes that a target supplies, with their values on CUDA. In a vector, "@" is the axis.
POSITIONS = {
    "thread_position_in_grid": "blockIdx.@ * blockDim.@ + threadIdx.@",
    "thread_position_in_threadgroup": "threadIdx.@",
    "threadgroup_position_in_grid": "blockIdx.@",
    "threads_per_grid": "gridDim.@ * blockDim.@",
    "threads_per_threadgroup": "blockDim.@",
    "threadgroups_per_grid": "gridDim.@",
    "thread_index_in_threadgroup": _INDEX,
    "thread_index_in_simdgroup": f"{_INDEX} % 32",
    "simdgroup_index_in_threadgroup": f"{_INDEX} / 32",
    "simdgroups_per_threadgroup": "(blockDim.x * blockDim.y * blockDim.z + 31) / 32",
    "threads_per_simdgroup": "32",
}
_SYNONYMS = {
    "thread_execution_width": "threads_per_simdgroup",
    "dispatch_threads_per_threadgroup": "threads_per_threadgroup",
    "dispatch_simdgroups_per_threadgroup": "simdgroups_per_threadgroup",
}
SPACES = ("device", "constant", "threadgroup", "thread")
_UNSUPPORTED = ("function_constant", "host_name", "stage_in", "vertex", "fragment")
_POSITION_TYPE = re.compile(r"(?:metal::)?(uint|ushort)(?:32_t)?([23]?)")
_SUBSET = "is outside the subset of Metal that runs on this device"


class BufferArgument(NamedTuple):
    name: str
    slot: int
    element: str  # the type pointed or referred to, without const
    space: str  # "device" or "constant"
    reference: bool
    written: bool


class PositionArgument(NamedTuple):
    name: str
    attribute: str  # one of POSITIONS
    scalar: str  # "uint" or "ushort"
    width: int

    def value(self, *components: str) -> str:
        """An expression for the argument, from those for the attribute's x, y and z."""
        kind = f"{self.scalar}{self.width}" if self.width > 1 else self.scalar
        return f"{kind}({', '.join(components[: self.width])})"


class Entry(NamedTuple):
    name: str
    arguments: tuple[BufferArgument | PositionArgument, ...]
    max_threads: str | None  # a constant expression

    @property
    def buffers(self) -> tuple[BufferArgument, ...]:
        return tuple(item for item in self.arguments if isinstance(item, BufferArgument))


class Translation(NamedTuple):
    code: str  # with every line where it was
    entries: tuple[Entry, ...]


def translate(source: str) -> Translation:
    """Raises CompileError, with the line, for what is outside the subset."""
    tokens = Tokens(source)
    entries = rewrite(tokens)
    return Translation(tokens.text(), entries)


def rewrite(tokens: Tokens) -> tuple[Entry, ...]:
    """Translates in place, for a caller that goes on to rewrite more."""
    entries: list[Entry] = []
    body, depth = range(0), 0
    # Macros that end before what their `threadgroup` applies to, and whether they end in a pointer.
    aliases: dict[str, bool] = {}
    for index, word in enumerate(tokens.words):
        if tokens.output[index] != word:
            continue
        if word == "#" and tokens[index + 1] == "include":
            _drop_include(tokens, index)
        elif word in aliases:
            _check_alias(tokens, index, aliases)
        elif word in SPACES:
            _rewrite_space(tokens, index, len(entries) - 1 if index in body else None, aliases)
        elif word == "double":
            tokens.refuse(index, "'double' is not supported in Metal")
        elif word in ("{", "}") and not tokens.in_directive[index]:
            depth += 1 if word == "{" else -1
        elif _starts_entry(tokens, index):
            templated = tokens[index - 1] == ">" and not tokens.in_directive[index - 1]
            if depth or templated or tokens.in_directive[index]:
                tokens.refuse(index, f"a kernel in a template, a macro or a namespace {_SUBSET}")
            entry, body = _parse_entry(tokens, index)
            if any(entry.name == other.name for other in entries):
                tokens.refuse(index, f"kernel '{entry.name}' is defined twice")
            entries.append(entry)
    return tuple(entries)


def _drop_include(tokens: Tokens, index: int) -> None:
    if tokens[index + 2] != "<" or not tokens[index + 3].startswith("metal_"):
        tokens.refuse(index, f"including anything but Metal's own headers {_SUBSET}")
    tokens.erase(index, tokens.closer(index + 2) + 1)


def _qualified(tokens: Tokens, index: int, start: int) -> tuple[int, str]:
    """The end of the words from `start`, and what the address space at `index` makes of them."""
    stop = start
    while tokens.in_directive[stop : stop + 1] == [tokens.in_directive[index]]:
        if tokens[stop + (tokens[stop] == "(")] in ("*", "&"):
            return stop, "pointer"
        if stop > start and tokens[stop] in ("=", ";", "[", ",", "{", "("):
            return stop, "variable"
        if not tokens[stop].isidentifier() and tokens[stop] not in ("::", "<"):
            break
        stop = 1 + (tokens.closer(stop) if tokens[stop] == "<" else stop)
    return stop, "unclear"


def _rewrite_space(tokens: Tokens, index: int, entry: int | None, aliases: dict[str, bool]) -> None:
    """Rewrites one address space, which stands in the body of `entry` or outside any."""
    start, (stop, kind) = index, _qualified(tokens, index, index + 1)
    while tokens[start - 1] in ("const", "constexpr", "static", "volatile"):
        start -= 1
    tokens.output[index] = ""
    if tokens[index] == "constant" and not {"const", "constexpr"} & set(tokens.words[start:stop]):
        tokens.output[index] = "MSL_CONSTANT" if kind == "variable" else "const"
    elif tokens[index] == "threadgroup" and kind == "variable":
        if entry is None or tokens.in_directive[index]:
            tokens.refuse(index, "a threadgroup variable must be declared in a kernel function")
        if tokens[start - 1] in ("typedef", "=", "<"):
            tokens.refuse(index, f"a threadgroup type that is no pointer {_SUBSET}")
        _check_alike(tokens, stop, pointer=False)
        _declare_shared(tokens, index, entry)
    elif tokens[index] == "threadgroup" and kind == "pointer":
        _check_alike(tokens, stop, pointer=True)
        if tokens.in_directive[index] and tokens.directive_start(stop + 1) == stop + 1:
            _note_alias(tokens, index, aliases, pointer=True)
    elif tokens[index] == "threadgroup" and tokens[stop] != "{":
        _note_alias(tokens, index, aliases)  # with a brace, it qualifies a member function


def _check_alike(tokens: Tokens, index: int, pointer: bool) -> None:
    """Refuses `threadgroup float *p, a[32];`, given a position in its first declarator.

    Each thread has its own pointer, but all share the array. One C++ declaration cannot say both.
    """
    for start in tokens.later_declarators(index):
        if (tokens[start + (tokens[start] == "(")] in ("*", "&")) != pointer:
            tokens.refuse(
                index, "declare threadgroup pointers and variables in separate statements"
            )


def _note_alias(
    tokens: Tokens, index: int, aliases: dict[str, bool], pointer: bool = False
) -> None:
    """Without its address space a variable would be each thread's own, so no doubt may remain."""
    if not tokens.in_directive[index]:
        tokens.refuse(index, f"a threadgroup variable declared through a macro {_SUBSET}")
    start = tokens.directive_start(index)
    if tokens[start + 1] == "define":
        aliases[tokens[start + 2]] = pointer


def _check_alias(tokens: Tokens, index: int, aliases: dict[str, bool]) -> None:
    after = tokens.closer(index + 1) + 1 if tokens[index + 1] == "(" else index + 1
    stop, kind = (after, "pointer") if aliases[tokens[index]] else _qualified(tokens, index, after)
    if kind == "pointer":
        _check_alike(tokens, stop, pointer=True)
    else:
        _note_alias(tokens, index, aliases)


def _declare_shared(tokens: Tokens, index: int, entry: int) -> None:
    positions = tokens.outermost(index, len(tokens.words))
    end = next((at for at in positions if tokens[at] == ";"), None)
    if end is None:
        tokens.refuse(index, "expected ';' after a threadgroup variable")
    tokens.output[index] = "MSL_SHARED"
    for declarator in tokens.items(index + 1, end):
        words = [tokens[at] for at in tokens.outermost(declarator.start, declarator.stop)]
        names = [word for word in words if word.isidentifier()]
        if not names or "=" in words or "{" in words:
            tokens.refuse(index, "a threadgroup variable needs a name, and cannot be initialised")
        tokens.output[end] += f" MSL_SHARED_DECLARED({entry}, {names[-1]})"


def _attributes(tokens: Tokens, index: int) -> tuple[dict[str, str], int]:
    """The attributes that start at `index`, each with its argument, and the position after them."""
    found = {}
    while tokens[index] == tokens[index + 1] == "[":
        end = tokens.closer(index)
        for item in tokens.items(index + 2, end - 1):
            if tokens[item.start] in _UNSUPPORTED:
                tokens.refuse(index, f"[[{tokens[item.start]}]] {_SUBSET}")
            found[tokens[item.start]] = tokens.spelling(item[2:-1])
        index = end + 1
    return found, index


def _starts_entry(tokens: Tokens, index: int) -> bool:
    attributes, after = _attributes(tokens, index)
    return "kernel" in attributes or (
        tokens[after] == "kernel" and tokens[after + 1] in ("void", "[")
    )


def _parse_entry(tokens: Tokens, start: int) -> tuple[Entry, range]:
    """Reads and rewrites a kernel function's signature. Also returns the range of its body."""
    attributes, index = _attributes(tokens, start)
    later, index = _attributes(tokens, index + (tokens[index] == "kernel"))
    if tokens[index] != "void" or tokens[index + 2] != "(":
        tokens.refuse(index, "expected 'void name(...)' after 'kernel'")
    tokens.erase(start, index)
    tokens.output[index] = "MSL_ENTRY void"
    close = tokens.closer(index + 2)
    if tokens[close + 1] != "{":
        tokens.refuse(close, f"a kernel declared without its body {_SUBSET}")

    arguments = [_parse_argument(tokens, item) for item in tokens.items(index + 3, close)]
    taken = [item.slot for item in arguments if isinstance(item, BufferArgument) and item.slot >= 0]
    for position, item in enumerate(arguments):
        if isinstance(item, BufferArgument) and item.slot < 0:
            taken.append(min(set(range(len(taken) + 1)).difference(taken)))
            arguments[position] = item._replace(slot=taken[-1])
    if len(set(taken)) < len(taken) or max(taken, default=0) >= SLOTS:
        tokens.refuse(index, f"buffer indices must be distinct and below {SLOTS}, got {taken}")

    limit = (attributes | later).get("max_total_threads_per_threadgroup")
    return Entry(tokens[index + 1], tuple(arguments), limit), range(close, tokens.closer(close + 1))


def _parse_argument(tokens: Tokens, item: range) -> BufferArgument | PositionArgument:
    """A buffer without an index gets slot -1."""
    stop = next((at for at in item if tokens[at] == "["), item.stop)
    attributes, end = _attributes(tokens, stop)
    attributes.pop("maybe_unused", None)
    words = [word for word in tokens.words[item.start : stop] if "__restrict" not in word]
    if end != item.stop or len(words) < 2 or not words[-1].isidentifier() or len(attributes) > 1:
        tokens.refuse(item.start, f"the argument '{tokens.spelling(item)}' {_SUBSET}")
    tokens.erase(stop, end)
    name = words.pop()
    if words[-1] == "const":
        words.pop()
    kind = [word for word in words if word not in (*SPACES, "const", "volatile", "*", "&")]
    spelled = re.sub(r" ?([^\w ]) ?", r"\1", " ".join(kind))
    attribute, value = next(iter(attributes.items()), ("buffer", None))
    attribute = _SYNONYMS.get(attribute, attribute)

    if attribute in POSITIONS:
        match = _POSITION_TYPE.fullmatch(spelled)
        if not match or (match[2] and "@" not in POSITIONS[attribute]):
            tokens.refuse(item.start, f"type '{spelled}' is not valid for [[{attribute}]]")
        return PositionArgument(name, attribute, match[1], int(match[2] or 1))
    if attribute != "buffer" or "threadgroup" in words:
        tokens.refuse(item.start, f"the argument '{name}', not a buffer or a position, {_SUBSET}")
    space = next((word for word in words if word in ("device", "constant")), None)
    if space is None or words[-1] not in ("*", "&"):
        tokens.refuse(item.start, f"'{name}' must be a 'device' or 'constant' pointer or reference")
    if value is not None and not value.isdecimal():
        tokens.refuse(item.start, f"a buffer index that is not a plain number {_SUBSET}")
    written = space == "device" and "const" not in words
    return BufferArgument(name, int(value or -1), spelled, space, words[-1] == "&", written)
