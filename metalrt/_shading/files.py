"""The shipped shader sources."""

import functools
import glob
import os
import re

DIRECTORY = os.path.join(os.path.dirname(os.path.dirname(__file__)), "shaders")

_INCLUDE = re.compile(r'^#include "(.+)"$')
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)


def names(pattern: str) -> list[str]:
    """The files that match a glob, as paths from the shader directory."""
    return sorted(glob.glob(pattern, root_dir=DIRECTORY))


@functools.cache
def read(name: str) -> str:
    # torch.mps.compile_shader takes nothing but ASCII.
    with open(os.path.join(DIRECTORY, name), encoding="ascii") as file:
        return file.read()


def without_comments(source: str) -> str:
    """Drops comments, and keeps every other character on its line."""
    return _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n") or " ", source)


@functools.cache
def expanded(name: str) -> str:
    """A file with its quoted includes pasted in, once each, since run-time compilers get one text.

    An include names a file of the same folder, or `folder/file`. `#line` directives keep the
    compiler's messages pointing at the files.
    """
    seen: set[str] = set()

    def paste(path: str) -> list[str]:
        if path in seen:
            return []
        seen.add(path)
        lines = [f'#line 1 "{path}"']
        for number, line in enumerate(read(path).splitlines(), start=1):
            if include := _INCLUDE.match(line):
                folder = "" if "/" in include[1] else os.path.dirname(path)
                lines += paste(os.path.join(folder, include[1]))
                lines.append(f'#line {number + 1} "{path}"')
            else:
                lines.append("" if line == "#pragma once" else line)
        return lines

    return "\n".join(paste(name)) + "\n"
