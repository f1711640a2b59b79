"""Splits shader source into tokens that can be rewritten in place."""

import re
from collections.abc import Iterator
from typing import NoReturn

from metalrt._errors import CompileError

_TOKEN = re.compile(
    r"""(?P<gap>(?:[^\S\n]|\\\r?\n|//[^\n]*|/\*.*?\*/)+)
      | "(?:\\.|[^"\\\n])*" | '(?:\\.|[^'\\\n])+' | \w+ | :: | .""",
    re.DOTALL | re.VERBOSE,
)
_LINE_DIRECTIVE = re.compile(r'#line (\d+) "(.*)"')
_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}


class Tokens:
    """`words[i]` is a token as written, and `output[i]` what it becomes. Lines never move."""

    def __init__(self, source: str) -> None:
        self.words: list[str] = []
        self.in_directive: list[bool] = []
        self._gaps = [""]  # the space and comments before each token, and after the last
        directive = False
        for match in _TOKEN.finditer(source):
            word = match[0]
            directive = word == "#" or (directive and word != "\n")
            if match["gap"] or word == "\n":
                self._gaps[-1] += word
            else:
                self.words.append(word)
                self.in_directive.append(directive)
                self._gaps.append("")
        self.output = list(self.words)

    def __getitem__(self, index: int) -> str:
        """A token, or "" beyond either end."""
        return self.words[index] if 0 <= index < len(self.words) else ""

    def text(self) -> str:
        return "".join(gap + word for gap, word in zip(self._gaps, [*self.output, ""], strict=True))

    def erase(self, start: int, stop: int) -> None:
        self.output[start:stop] = [""] * (stop - start)

    def spelling(self, indices: range) -> str:
        """Some rewritten tokens, on one line."""
        parts = (" " * bool(self._gaps[index]) + self.output[index] for index in indices)
        return " ".join("".join(parts).split())

    def directive_start(self, index: int) -> int:
        """The position of the first token on this one's line, with its continuations."""
        while index and "\n" not in re.sub(r"\\\r?\n", "", self._gaps[index]):
            index -= 1
        return index

    def closer(self, start: int) -> int:
        """The position of the bracket that closes the one at `start`."""
        opener, depth = self.words[start], 0
        for index in range(start, len(self.words)):
            depth += (self.words[index] == opener) - (self.words[index] == _CLOSERS[opener])
            if not depth:
                return index
        self.refuse(start, f"'{opener}' is never closed")

    def outermost(self, start: int, stop: int) -> Iterator[int]:
        """The positions in a range, less those inside brackets or closing them."""
        while start < stop:
            yield start
            start = 1 + (self.closer(start) if self.words[start] in _CLOSERS else start)

    def items(self, start: int, stop: int) -> Iterator[range]:
        """The parts of a comma-separated list."""
        for index in self.outermost(start, stop):
            if self.words[index] == ",":
                yield range(start, index)
                start = index + 1
        if start < stop:
            yield range(start, stop)

    def later_declarators(self, index: int) -> list[int]:
        """Where the declarators start that follow the one at `index` in the same statement.

        There are none if it is a parameter, a cast, a template's argument or a function.
        """
        starts, assigned = [], False
        while (word := self[index]) != ";":
            if word in ("", ")", "}", "#") or (word == ">" and not assigned):
                return []
            if word == "{" and self[self.closer(index) + 1] not in (",", ";"):
                return []
            assigned |= word == "="
            if word == ",":
                starts.append(index + 1)
            if word in ("(", "[", "{") or (word == "<" and self._opens_template(index)):
                index = self.closer(index)
            index += 1
        return starts

    def _opens_template(self, index: int) -> bool:
        """Whether a `<` is closed before its expression ends, which a comparison is not."""
        depth = 1
        while depth and self[index := index + 1] not in ("", ";", "=", "?"):
            depth += (self[index] == "<") - (self[index] == ">")
        return not depth

    def refuse(self, index: int, reason: str) -> NoReturn:
        """Raises an error in the form of a compiler's."""
        before = zip(self._gaps[: index + 1], self.words, strict=False)
        file, line = "program_source", 0
        for text in "".join(gap + word for gap, word in before).split("\n"):
            line += 1
            if directive := _LINE_DIRECTIVE.match(text):
                file, line = directive[2], int(directive[1]) - 1
        raise CompileError(f"{file}:{line}: error: {reason}")
