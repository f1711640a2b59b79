"""`metalrt generate`: text on standard output, and all else on standard error."""

import contextlib
import dataclasses
import sys
import threading
import time
from collections.abc import Mapping
from typing import Any, Literal

import metalrt
from metalrt import models
from metalrt._cli.answers import show
from metalrt._cli.terminal import note

_ROOM = 8192  # beyond the prompt, by default; a reasoning model can think for thousands of tokens
_HELLO: list[Mapping[str, object]] = [{"role": "user", "content": "Hello"}]


def _read_input() -> str:
    """The text on standard input, if that is a file or a pipe."""
    if sys.stdin.isatty():
        return ""
    hint = threading.Timer(3, note, ["waiting for standard input to end; `</dev/null` skips it"])
    hint.start()
    try:
        data = sys.stdin.buffer.read()
    finally:
        hint.cancel()
    with contextlib.suppress(UnicodeDecodeError):
        if b"\0" not in data:  # as in UTF-16, or a binary file
            return data.decode("utf-8-sig").replace("\r\n", "\n")
    raise ValueError("standard input is not UTF-8 text, or has a NUL; `iconv -t UTF-8` converts")


def generate(
    prompt: str | None,
    model: str,
    device: str | None,
    quantize: Literal["Q8_0", "Q4_0"] | None,
    draft: str | None,
    system: str | None,
    no_think: bool,
    context: int | None,
    max_tokens: int | None,
    **settings: Any,
) -> bool:
    models.Sampling(**settings)  # a mistake should not wait for a download
    if prompt is not None or not sys.stdin.isatty():
        piped = _read_input()
        prompt = f"{piped.rstrip()}\n\n{prompt}" if piped.strip() and prompt else prompt or piped
        if not prompt.strip():
            raise ValueError("the prompt is empty")

    dev, started = metalrt.device(device), time.perf_counter()
    loaded = models.load(model, device=dev, quantize=quantize)
    if (tokenizer := loaded.tokenizer) is None:
        raise ValueError(f"{model}: there is no tokenizer, so this model cannot read text")
    opening = [] if system is None else [{"role": "system", "content": system}]
    variables: dict[str, Any] = {"enable_thinking": False} if no_think else {}
    continues = tokenizer.chat_template is None
    if continues and (prompt is None or opening):
        raise ValueError(f"{model}: a chat or --system needs a chat template, and it has none")
    sampling = dataclasses.replace(loaded.sampling, **settings)
    size, seconds = loaded.nbytes / 1e9, time.perf_counter() - started
    ready = f"{model}: {size:.2f} GB on {dev.kind} ({dev.architecture}), loaded in {seconds:.1f} s"

    def answer(turns: str | list[Mapping[str, object]], limit: int | None) -> models.Answer:
        given = turns if isinstance(turns, str) else [*opening, *turns]
        return loaded.generate(given, limit, sampling, context=context, draft=draft, **variables)

    if no_think and not continues:
        thinking, direct = (tokenizer.chat(_HELLO, enable_thinking=x) for x in (True, False))
        if thinking == direct:
            note("--no-think has no effect: this model's chat template has no switch for thinking")
    if prompt is not None:
        turns: list[Mapping[str, object]] = [{"role": "user", "content": prompt}]
        only = answer(prompt if continues else turns, max_tokens or context or _ROOM)
        note(ready)
        if continues:
            note("it has no chat template, so it continues the prompt")
        show(only, max_tokens)
        return True

    from metalrt._cli.chat import Chat, converse  # whose line editor is slow to import

    context = context or min(max(_ROOM, max_tokens or 0), loaded.context)
    # This allocates the decoder and loads any drafter, so that a mistake does not wait for a turn.
    answer(_HELLO, 0).close()
    note(ready)
    converse(
        Chat(
            lambda turns: answer(turns, max_tokens),
            lambda turns: len(tokenizer.chat([*opening, *turns], **variables)),
            context,
            max_tokens,
        )
    )
    return True
