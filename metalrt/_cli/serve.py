"""`metalrt serve`: one model behind OpenAI's and Anthropic's APIs."""

import bisect
import os
from typing import Literal

import metalrt
from metalrt import models
from metalrt._cli.terminal import note
from metalrt.models._drafters import Drafter, open_drafter
from metalrt.models._extra import models_extra

_USUAL = 4096  # tokens that each sequence has room for by default, beside one full context


def _sequences(model: models.Model, context: int | None, room: int, drafter: Drafter | None) -> int:
    """Eight, or fewer if their states and windows would take the room for pages and snapshots."""
    tokens = context or min(model.context, _USUAL)
    least = {count: model._decoder_bytes(count, tokens, drafter)[0] for count in (8, 4, 2, 1)}
    return next(n for n in least if least[n] - least[1] <= max(room - least[1], 0) // 2)


def _plan(
    model: models.Model, sequences: int | None, context: int | None, room: int, draft: str | None
) -> tuple[int, int, int]:
    """The sequences and the longest context that fit in `room` bytes, and the bytes to take.

    A number that is given stays as it is.
    """
    drafter = open_drafter(draft, model._network)  # once, as that loads its weights
    sequences = sequences or _sequences(model, context, room, drafter)

    def least(tokens: int) -> int:
        return model._decoder_bytes(sequences, tokens, drafter)[0]

    context = context or max(bisect.bisect(range(1, model.context + 1), room, key=least), 1)
    ample = least(context) + model._decoder_bytes(sequences, min(context, _USUAL), drafter)[1]
    return sequences, context, max(min(ample, room), least(context))


def serve(
    model: str,
    device: str | None,
    quantize: Literal["Q8_0", "Q4_0"] | None,
    draft: str | None,
    host: str,
    port: int,
    sequences: int | None,
    context: int | None,
    memory: int | None,
    api_key: str | None,
) -> bool:
    with models_extra("serve"):
        from metalrt._server.app import App, is_loopback
        from metalrt._server.engine import Engine
        from metalrt._server.run import Server, listen
        from metalrt._server.service import Service

    key = api_key or os.environ.get("METALRT_API_KEY")
    with listen(host, port, key) as listener:  # a mistake should not wait for a download
        dev = metalrt.device(device)
        loaded = models.load(model, device=dev, quantize=quantize)
        if (tokenizer := loaded.tokenizer) is None:
            raise ValueError(f"{model}: there is no tokenizer, so this model cannot read text")
        # The other half is for the graphs' scratch, a drafter's weights, and other programs.
        room = memory or dev._free_bytes() // 2
        sequences, context, usual = _plan(loaded, sequences, context, room, draft)
        decoder = loaded.decoder(sequences, context, draft, memory=memory or usual)
        decoder._warm_up()
        note(
            f"{model} on {dev.kind} ({dev.architecture}): {sequences} sequences of up to "
            f"{context} tokens share {decoder.memory / 1e9:.2f} GB"
        )
        address, port = listener.getsockname()[:2]
        engine = Engine(loaded, decoder, sequences)
        service = Service(model, loaded, tokenizer, context)
        server = Server(App(service, engine, key, host if is_loopback(address) else None), engine)
        with server.capture_signals():
            note(f"ready at http://{f'[{address}]' if ':' in address else address}:{port}")
            server.run([listener])
    return True
