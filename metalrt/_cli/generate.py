"""`metalrt generate`: text on standard output, and all else on standard error."""

import contextlib
import dataclasses
import sys
import threading
import time
from typing import Any, Literal

import metalrt
from metalrt import models
from metalrt._cli.answers import Answerer, note
from metalrt._cli.chat import Chat, check_room, converse

_ROOM = 8192  # beyond the prompt, by default; a reasoning model can think for thousands of tokens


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
            return data.decode("utf-8-sig")
    raise ValueError("standard input is not UTF-8 text; `iconv -t UTF-8` converts it")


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
    variables = {"enable_thinking": False} if no_think else {}
    if tokenizer.chat_template is None:
        if prompt is None or opening:
            raise ValueError(f"{model}: a chat or --system needs a chat template, and it has none")
        tokens = tokenizer.encode(prompt, bos=True)
    elif prompt is not None:
        tokens = tokenizer.chat([*opening, {"role": "user", "content": prompt}], **variables)
    else:
        tokens = []

    context = context or min(len(tokens) + max(_ROOM, max_tokens or 0), loaded._network.context)
    check_room(len(tokens), context)
    sampling = dataclasses.replace(loaded.sampling, **settings)
    answerer = Answerer(loaded, tokenizer, sampling, context, max_tokens, draft, prompt is None)
    size, seconds = loaded._network.nbytes / 1e9, time.perf_counter() - started
    note(f"{model}: {size:.2f} GB on {dev.kind} ({dev.architecture}), loaded in {seconds:.1f} s")
    if tokenizer.chat_template is None:
        note("it has no chat template, so it continues the prompt")
    if prompt is None:
        converse(Chat(answerer, opening, variables), answerer.interrupted)
    else:
        answerer.answer(tokens)
    return True
