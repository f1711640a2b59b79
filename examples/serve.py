"""Continuous batching with speculation: requests come and go, and each round serves them all.

    python examples/serve.py
    python examples/serve.py "Name a fruit." "Count to ten." --sequences 2 --draft none

It runs SmolLM2-135M-Instruct unless told otherwise, and needs the `models` extra. The drafter
"lookup" continues a match from a sequence's own tokens, and pays when an answer quotes its prompt.
"""

import argparse
import dataclasses
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator

from metalrt import models

PASSAGE = (
    "The ferry leaves the north pier at seven, calls at both islands, and is back before noon. "
    "Bicycles travel free, but must be booked a day ahead."
)
PROMPTS = [
    f"Repeat this text exactly: {PASSAGE}",
    "What is the capital of France?",
    f"{PASSAGE}\n\nWhen does the ferry leave?",
    "Write a Python function that reverses a string.",
    "Name three kinds of tree.",
]


@dataclasses.dataclass
class Request:
    """Each has its own settings, and gets the answer that it would get alone."""

    text: str
    prompt: list[int]
    max_tokens: int
    sampling: models.Sampling
    answer: list[int] = dataclasses.field(default_factory=list)


def serve(decoder: models.Decoder, slots: int, requests: Iterable[Request]) -> Iterator[Request]:
    """Yields each request as it finishes. A waiting one takes its slot in the very next round."""
    waiting, running = deque(requests), {}
    while waiting or running:
        while waiting and len(running) < slots:
            request, sequence = waiting.popleft(), decoder.sequence()
            sequence.start(request.prompt, max_tokens=request.max_tokens, sampling=request.sampling)
            running[sequence] = request
        for sequence, tokens in decoder.step().items():
            running[sequence].answer += tokens
        for sequence in [sequence for sequence in running if sequence.done]:
            sequence.close()
            yield running.pop(sequence)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--draft", default="lookup", help="lookup, a DFlash checkpoint, or none")
    parser.add_argument("--sequences", type=int, default=3, help="the most to serve at once")
    parser.add_argument("--tokens", type=int, default=96, help="the most in an answer")
    parser.add_argument("--temperature", type=float, default=0)
    options = parser.parse_args(arguments)

    model = models.load(options.model)
    tokenizer, requests = model.tokenizer, []
    for seed, text in enumerate(options.prompts):
        prompt = tokenizer.chat([{"role": "user", "content": text}])
        sampling = models.Sampling(temperature=options.temperature, seed=seed)
        requests.append(Request(text, prompt, options.tokens, sampling))
    context = max(len(request.prompt) for request in requests) + options.tokens
    draft = None if options.draft == "none" else options.draft
    decoder = model.decoder(sequences=options.sequences, context=context, draft=draft)

    start = time.perf_counter()
    for request in serve(decoder, options.sequences, requests):
        words = [token for token in request.answer if token not in tokenizer.stop_tokens]
        print(f"> {request.text}\n{tokenizer.decode(words)}\n", flush=True)
    seconds, stats = time.perf_counter() - start, decoder.stats
    print(
        f"[{sum(len(request.answer) for request in requests)} tokens in {seconds:.2f} s and "
        f"{stats.rounds} rounds; {stats.accepted} of {stats.drafted} drafts accepted]",
        file=sys.stderr,
    )


if __name__ == "__main__":
    main()
