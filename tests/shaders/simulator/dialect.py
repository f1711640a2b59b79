"""Checks that a shader keeps to what Apple's compiler is known to accept. It is a net with holes.

python -m tests.shaders.simulator.dialect                    every kernel that the cases plan
python -m tests.shaders.simulator.dialect topk gdn           those of these families
python -m tests.shaders.simulator.dialect 'name<half, 4>'    one instantiation
python -m tests.shaders.simulator.dialect path/to/own.metal  a whole library
"""

import re
import sys
from pathlib import Path

from metalrt._errors import CompileError
from metalrt._shading import files, kernels
from metalrt._shading.cuda import frontend
from metalrt._shading.cuda.tokens import Tokens
from tests.shaders.simulator import toolchain
from tests.shaders.simulator.instantiations import METAL_TARGETS, instantiations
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


def check(source, *, bfloat=True):
    """Raises CompileError with every mistake found in a Metal library."""
    code = _as_cpp(source)
    flags = toolchain.with_header("dialect.h", _FLAGS, bfloat=bfloat, matrix=True)
    done = toolchain.run_tool(
        *(toolchain.CLANG, *flags, "-fsyntax-only", "-ferror-limit=0", "-fno-caret-diagnostics"),
        *("-Xclang", "-ast-dump", "-xc++", "-"),
        text=code,
        check=False,
    )
    diagnostics = _DIAGNOSTIC.findall(done.stderr)
    if done.returncode and not diagnostics:
        raise CompileError(done.stderr)
    errors = [text.rstrip() for text in diagnostics if not _ALLOWED.search(text)]
    if errors := errors + lint(code, done.stdout):
        raise CompileError("\n".join(errors))


def libraries(instantiated):
    """By shader file, one source with the entry points of all the given kernels in it."""
    sources = {}
    for kernel in sorted(instantiated):
        file = kernels.signatures()[kernel.name].file
        shared = files.expanded(file)
        sources[file] = sources.get(file, shared) + kernels.metal_source(kernel)[len(shared) :]
    return sources


def _chosen(words):
    if len(words) == 1 and words[0].endswith(".metal"):
        return {words[0]: Path(words[0]).read_text()}
    if len(words) == 1 and (named := re.fullmatch(r"(\w+)<(.*)>", words[0])):
        return libraries([kernels.Kernel(named[1], tuple(re.findall(r"[^, ]+", named[2])), 32)])
    return libraries({k for target in METAL_TARGETS for k in instantiations(target, *words)})


def main(words):
    sources = _chosen(words)
    failures = 0
    for name, source in sources.items():
        try:
            check(source)
            print(f"{name}: ok")
        except CompileError as error:
            failures += 1
            print(error)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
