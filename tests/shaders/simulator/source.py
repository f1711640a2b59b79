"""Writes the C++ that the simulator compiles for a Metal library."""

import itertools
import re

from metalrt._shading.cuda import frontend
from metalrt._shading.cuda.tokens import Tokens

_VECTOR = re.compile(r"(?:packed_)?(u?char|u?short|u?int|u?long|half|float|bfloat)([234])")


def rewrite_vector_constructors(tokens):
    """Makes calls of `float4(...)`, `vec<T, 4>(...)`, `float4 x(...)` and static casts.

    Metal's compiler gives its vectors constructors; in clang, the same vectors have none.
    """
    for index, word in enumerate(tokens.words):
        vector = _VECTOR.fullmatch(word)
        if word == "vec" and tokens[index + 1] == "<":
            after = tokens.closer(index + 1) + 1
            construct = f"metal::_construct{tokens.spelling(range(index + 1, after))}"
        elif vector:
            after, construct = index + 1, f"metal::_construct<{vector[1]}, {vector[2]}>"
        else:
            continue
        start = index - 2 * (tokens[index - 1] == "::")
        if tokens[start - 2] == "static_cast" and tokens[after] == ">":
            start, after = start - 2, after + 1
        if _calls(tokens, after):
            tokens.erase(start, after)
            tokens.output[index] = construct
        elif _initialises(tokens, after):
            tokens.output[after] += f" = {construct}"


def _calls(tokens, opener):
    """Tells `float4(*p)` from the declarator in `float4 (&x)[2]`."""
    return tokens[opener] == "(" and not (
        tokens[opener + 1] in ("*", "&") and tokens[tokens.closer(opener) + 1] == "["
    )


def _initialises(tokens, name):
    """Tells the variable in `float4 x(a, b);` from the function in `float4 f(float a);`."""
    if not tokens[name].isidentifier() or tokens[name + 1] != "(":
        return False
    close = tokens.closer(name + 1)
    pairs = itertools.pairwise(tokens.words[name + 2 : close])
    declares = any(a.isidentifier() and b.isidentifier() for a, b in pairs)
    return tokens[close + 1] == ";" and close > name + 2 and not declares


def _argument(argument):
    if isinstance(argument, frontend.PositionArgument):
        parts = ", ".join(f"at.{argument.attribute}[{axis}]" for axis in range(argument.width))
        if argument.width == 1:
            return parts
        return f"metal::_construct<{argument.scalar}, {argument.width}>({parts})"
    return f"{'*' * argument.reference}({argument.element} *)slots[{argument.slot}]"


def _describe(buffer):
    element = "char" if buffer.element == "void" else buffer.element
    written = str(buffer.written).lower()
    return f'{{"{buffer.name}", {buffer.slot}, sizeof({element}), alignof({element}), {written}}},'


def _wrapper(number, entry):
    return f"""
static void simulator_entry{number}(void *const *slots, const simulator::Position &at) {{
    ::{entry.name}({", ".join(map(_argument, entry.arguments))});
}}
static const SimulatorArgument simulator_arguments{number}[] = {{
    {" ".join(map(_describe, entry.buffers))} {{}}}};
"""


def _row(number, entry):
    variables = f"simulator::variables<{number}>"
    return f"""
    simulator_programs[{number}] = {{
        simulator_entry{number}, {variables}, __ehdr_start, _edata, simulator_shipped}};
    simulator_kernels[{number}] = {{
        "{entry.name}", simulator_arguments{number}, {len(entry.buffers)},
        uint32_t({entry.max_threads or "SIMULATOR_MAX_THREADS"}),
        simulator::threadgroup_bytes({variables}), &simulator_programs[{number}]}};
"""


def library_source(msl):
    tokens = Tokens(msl)
    entries = frontend.rewrite(tokens)
    rewrite_vector_constructors(tokens)
    return f"""#line 1 "program_source"
{tokens.text()}
#line 1 "simulator"
constexpr bool simulator_shipped = {str("#define KERNEL inline" in msl).lower()};
{"".join(itertools.starmap(_wrapper, enumerate(entries)))}
static simulator::Program simulator_programs[{len(entries)} + 1];
static SimulatorKernel simulator_kernels[{len(entries)} + 1];

extern "C" __attribute__((visibility("default"), disable_sanitizer_instrumentation))
const SimulatorLibrary *simulator_library() {{
    {"".join(itertools.starmap(_row, enumerate(entries)))}
    static const SimulatorLibrary library = {{simulator_kernels, {len(entries)}, simulator::run}};
    return &library;
}}
"""
