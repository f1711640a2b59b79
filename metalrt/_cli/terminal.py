"""The standard streams. Text from a model or a checkpoint must not drive the user's terminal."""

import io
import os
import sys

_ESCAPES = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if code not in b"\t\n"
}
_ESCAPES[ord("\r")] = ""  # as in a Windows line end


def visible(text: str) -> str:
    """Spells out control characters, such as the escape that begins a terminal's commands."""
    return text.translate(_ESCAPES)


def note(text: str) -> None:
    print(f"[{visible(text)}]", file=sys.stderr, flush=True)


def complain(error: BaseException) -> None:
    text = str(error) or ("out of memory" if isinstance(error, MemoryError) else repr(error))
    print(f"metalrt: {visible(text)}", file=sys.stderr)


def open_streams() -> None:
    """Python has None for a closed stream, and would then print notes into the answer."""
    if sys.stdin is None:
        sys.stdin = open(os.devnull)  # noqa: SIM115
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    if sys.stdout is None:
        raise OSError("standard output is closed")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # its encoding may lack a character
