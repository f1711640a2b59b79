"""The stand-in's shader compiler. As a program: the features as argument, the source on stdin."""

import sys

from metalrt._errors import CompileError
from tests.shaders import simulator


def compile_source(source, features):
    """Whether it compiled for a GPU with these features, and the library's path or the log."""
    try:
        return True, str(simulator.build(source, bfloat=features & 1, matrix=features >> 1))
    except CompileError as error:
        return False, str(error)


if __name__ == "__main__":
    compiled, answer = compile_source(sys.stdin.read(), int(sys.argv[1]))
    sys.stdout.write(answer)
    sys.exit(not compiled)
