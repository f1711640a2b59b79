"""Checks that a shader keeps to what Apple's compiler is known to accept. It is a net with holes.

python -m tests.shaders.simulator.dialect                    every form of every kernel
python -m tests.shaders.simulator.dialect topk gdn           those of these families
python -m tests.shaders.simulator.dialect 'name<half, 4>'    one instantiation
python -m tests.shaders.simulator.dialect path/to/own.metal  a whole library
"""

import re
import sys
from functools import partial
from pathlib import Path

from metalrt._errors import CompileError
from metalrt._shading import files, kernels
from metalrt._shading.cuda import frontend
from metalrt._shading.cuda.tokens import Tokens
from tests.shaders.simulator import toolchain
from tests.shaders.simulator.forms import forms, samples
from tests.shaders.simulator.lints import lint
from tests.shaders.simulator.source import rewrite_vector_constructors

_FLAGS = [*toolchain.LANGUAGE, "-std=c++14", "-Werror=c++17-extensions", "-Werror=c++20-extensions"]
_DIAGNOSTIC = re.compile(r"^.*?\berror: .*\n(?:(?!.*?\berror: ).*\n)*", re.MULTILINE)

# Metal copies structs between address spaces, which C++ cannot, and takes a little C++17.
_ALLOWED = re.compile(
    r"implicit copy (constructor|assignment operator)\) not viable: .*address space"
    r"|constexpr if is a C|hexadecimal floating literals are a C"
)


def _as_cpp(source):
    """The source without its attributes, but with its address spaces."""
    tokens = Tokens(source)
    frontend.rewrite(tokens)
    for index, word in enumerate(tokens.words):
        if tokens.output[index] == "MSL_SHARED":
            tokens.output[index] = "static __attribute__((loader_uninitialized)) threadgroup"
        elif word in frontend.SPACES or word == ";":
            tokens.output[index] = word
    rewrite_vector_constructors(tokens)
    return f'#line 1 "program_source"\n{tokens.text()}'


def check(source, *, bfloat=True, lints=True):
    """Raises CompileError with every mistake found in a Metal library."""
    code = _as_cpp(source)
    flags = toolchain.with_header("dialect.h", _FLAGS, bfloat=bfloat, matrix=True)
    done = toolchain.run_tool(
        *(toolchain.CLANG, *flags, "-fsyntax-only", "-ferror-limit=0", "-fno-caret-diagnostics"),
        *("-Xclang", "-ast-dump") * lints,
        *("-xc++", "-"),
        text=code,
        check=False,
    )
    diagnostics = _DIAGNOSTIC.findall(done.stderr)
    if done.returncode and not diagnostics:
        raise CompileError(done.stderr)
    errors = [text.rstrip() for text in diagnostics if not _ALLOWED.search(text)]
    if errors := errors + lint(code, done.stdout):
        raise CompileError("\n".join(errors))


def library(instantiated):
    """One source with the entry points of kernels of one shader file."""
    first, *others = map(kernels.metal_source, sorted(instantiated))
    shared = files.expanded(kernels.signatures()[min(instantiated).name].file)
    return first + "".join(source.removeprefix(shared) for source in others)


def check_file(file):
    """Every form of a shipped file's kernels, on a GPU without bfloat.

    The lint takes several times as long as the compiler, and reads only samples.
    """
    linted = samples(file)
    check(library(linted), bfloat=False)
    if rest := forms(file) - linted:
        check(library(rest), bfloat=False, lints=False)


def _checks(words):
    if len(words) == 1 and words[0].endswith(".metal"):
        return {words[0]: partial(check, Path(words[0]).read_text())}
    if len(words) == 1 and (named := re.fullmatch(r"(\w+)<(.*)>", words[0])):
        kernel = kernels.Kernel(named[1], tuple(re.findall(r"[^, ]+", named[2])), 32)
        return {words[0]: partial(check, library([kernel]))}
    chosen = [file for family in words or "*" for file in files.names(f"{family}/*.metal")]
    if not chosen:
        sys.exit(f"no shaders in {' or '.join(words)}")
    return {file: partial(check_file, file) for file in chosen}


def main(words):
    failures = 0
    for name, run in _checks(words).items():
        try:
            run()
            print(f"{name}: ok")
        except CompileError as error:
            failures += 1
            print(error)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
