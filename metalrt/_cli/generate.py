"""`metalrt generate`: text on standard output, and all else on standard error."""

import dataclasses
import io
import sys
import time
from typing import Literal, TypedDict, Unpack

import metalrt
from metalrt import models
from metalrt._cli.answers import Answerer, note
from metalrt._cli.chat import Chat, check_room, converse

_ROOM = 8192  # beyond the prompt, by default; a reasoning model can think for thousands of tokens


class _Settings(TypedDict, total=False):
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    presence_penalty: float
    repetition_penalty: float
    seed: int


def _sampling(usual: models.Sampling, given: _Settings) -> models.Sampling:
    """A filter asks for sampling, even of a model that is greedy by default."""
    if not usual.temperature and given.keys() & {"top_k", "top_p", "min_p"}:
        usual = dataclasses.replace(usual, temperature=1.0)
    return dataclasses.replace(usual, **given)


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
    **settings: Unpack[_Settings],
) -> bool:
    models.Sampling(**settings)  # a mistake should not wait for a download
    if prompt is None and not sys.stdin.isatty():
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", errors="replace")
    if prompt is not None and not prompt.strip():
        raise ValueError("the prompt is empty")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # its encoding may lack a character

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
    sampling = _sampling(loaded.sampling, settings)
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
