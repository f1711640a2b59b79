"""A loaded checkpoint: its network, its tokenizer and its own settings."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Literal

from metalrt import Device
from metalrt._types import constructor_shows
from metalrt.models._checkpoints.architecture import Architecture
from metalrt.models._constraint import AnyConstraint, after_thinking
from metalrt.models._decoding.budget import Budget
from metalrt.models._decoding.decoder import Decoder, TextFacts
from metalrt.models._decoding.runner import DeviceRunner, shapes_of
from metalrt.models._decoding.sampling import GREEDY, Sampling
from metalrt.models._decoding.sequence import count_of
from metalrt.models._decoding.snapshots import Markers
from metalrt.models._drafters import Drafter, open_drafter
from metalrt.models._kept import KeptDecoder
from metalrt.models._load import load_network
from metalrt.models._network import Network
from metalrt.models._source import Source
from metalrt.models._text import Tokenizer
from metalrt.models._text.answer import Answer
from metalrt.models._text.prompts import prepare

_CONTEXT = 4096


@constructor_shows()
class Model:
    """A language model on a device, from `load`. Several decoders may share it.

    Attributes:
        context: The number of tokens that it was trained for.
        vocabulary: The number of its logits.
        sampling: The checkpoint's own settings, which `generate` uses by default.
        nbytes: The memory that its weights take.
    """

    def __init__(
        self,
        _network: Network,
        _tokenizer: Tokenizer | Callable[[], Tokenizer | None] | None = None,
        _stops: frozenset[int] = frozenset(),
        _sampling: Sampling = GREEDY,
    ) -> None:
        self._network, self._text = _network, _tokenizer
        self._stops, self.sampling = _stops, _sampling
        self.context, self.vocabulary = _network.context, _network.vocabulary
        self.nbytes = _network.nbytes
        self._kept = KeptDecoder(_network)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        """None if the checkpoint has none. It is built on first use."""
        if callable(text := self._text):
            text = self._text = text()  # which frees the files' bytes
        return text

    @functools.cached_property
    def _stop_tokens(self) -> frozenset[int]:
        named = self.tokenizer.stop_tokens if self.tokenizer else ()
        return self._stops.union(token for token in named if token < self._network.vocabulary)

    @functools.cached_property
    def _markers(self) -> Markers:
        with contextlib.suppress(ValueError):  # token ids run even with a damaged tokenizer
            if tokenizer := self.tokenizer:
                return Markers(self._stop_tokens | tokenizer._turn_ends, tokenizer._tool_results)
        return Markers(self._stops)

    def decoder(
        self,
        sequences: int = 1,
        context: int = _CONTEXT,
        draft: Source | None = None,
        *,
        memory: int | None = None,
    ) -> Decoder:
        """Allocates the caches for that many sequences, of up to `context` tokens each.

        Args:
            draft: "lookup", which continues a match from a sequence's own tokens; "mtp", the
                checkpoint's own multi-token prediction head; or the source of a DFlash or DFlash2
                checkpoint. Each leaves greedy output as it is (on a GPU, but for near ties), and
                sampled output with the model's distribution.
            memory: The bytes for pages, recurrent states and snapshots together. By default every
                sequence can reach `context` at once. With less, some wait or are recomputed.

        Raises:
            ValueError: `memory` is too little for one sequence to reach `context`, or the
                checkpoint has no head for "mtp".
            AllocationError: The device has too little free.
        """
        count = count_of("decoder", "sequences", sequences, 1)
        context = count_of("decoder", "context", context, 1)
        if memory is not None:
            memory = count_of("decoder", "memory", memory, 0, 2**63 - 1)
        drafter = open_drafter(draft, self._network)
        shapes = shapes_of(self._network, drafter, count, context)
        shapes = Budget(shapes).divide(self._network.device, memory)
        text = TextFacts(lambda: self.tokenizer, lambda: self._stop_tokens, lambda: self._markers)
        return Decoder(DeviceRunner(self._network, drafter, shapes), text)

    def _decoder_bytes(
        self, sequences: int, context: int, drafter: Drafter | None = None
    ) -> tuple[int, int]:
        """The least `memory` of a decoder, and its default."""
        budget = Budget(shapes_of(self._network, drafter, sequences, context))
        return budget.least, budget.default

    def generate(
        self,
        prompt: str | list[Mapping[str, object]],
        max_tokens: int | None = None,
        sampling: Sampling | None = None,
        *,
        context: int | None = None,
        draft: Source | None = None,
        stop: str | Iterable[str] | None = None,
        constraint: AnyConstraint | None = None,
        **variables: object,
    ) -> Answer:
        """Streams the answer to a string or a list of messages, in whole characters.

        It ends at a stop token or a stop string, which it leaves out, at `max_tokens`, or at the
        context's end. The model keeps a decoder between calls, so a chat that sends its history
        again computes only what is new. Threads may call it, and answers may be open side by side.

        Args:
            prompt: It goes through the chat template. Without one, a string is continued.
            sampling: By default the checkpoint's own settings.
            context: By default the prompt and `max_tokens` (or 4096), within the trained length.
            draft: As in `decoder`.
            stop: Strings at which to end, whichever tokens they span.
            constraint: As in `Sequence.generate`. It binds after any thinking.
            variables: For the template, as in `Tokenizer.chat`.
        """
        for name in (field.name for field in dataclasses.fields(Sampling)):
            if name in variables:
                raise TypeError(f"generate: pass {name} as sampling=models.Sampling({name}=...)")
        if (tokenizer := self.tokenizer) is None:
            raise ValueError("generate: the checkpoint has no tokenizer; give ids to a decoder()")
        most = self.context if context is None else count_of("generate", "context", context, 1)
        new = _CONTEXT if context is None else most
        new = new if max_tokens is None else count_of("generate", "max_tokens", max_tokens, 0)
        prepared = prepare(tokenizer, prompt, variables, limit=most - 1)
        ids, stream = prepared.ids, prepared.stream(() if stop is None else stop)
        new = min(new, most - len(ids))
        if constraint is not None and tokenizer.chat_template is not None:
            constraint = after_thinking(constraint, tokenizer, ids)

        # These do not refer to the model, so it is in no cycle, and dropping it frees the weights.
        stops, markers = self._stop_tokens, self._markers
        text = TextFacts(lambda: tokenizer, lambda: stops, lambda: markers)
        sequence = self._kept.sequence(text, ids, len(ids) + new, most, draft)
        with contextlib.ExitStack() as on_error:
            on_error.enter_context(sequence)
            sampling = self.sampling if sampling is None else sampling
            tokens = sequence.generate(ids, new, sampling, constraint=constraint)
            on_error.pop_all()
        tools = variables.get("tools")
        tools = list(tools) if isinstance(tools, list | tuple) else []
        return Answer(prepared, tools, sequence, tokens, stops, stream)


def load(
    source: Source,
    *,
    device: Device | str | None = None,
    quantize: Literal["Q8_0", "Q4_0", "q8_0", "q4_0"] | None = None,
    architecture: Architecture | None = None,
) -> Model:
    """Loads a checkpoint onto a device, by default `metalrt.device()`.

    Args:
        source: A folder of safetensors, a .gguf file, or a name on the hub, such as
            "owner/name", "owner/name@revision", "owner/name:Q4_K_M" or "owner/name:file.gguf".
        quantize: Rounds a float checkpoint's matrices to this format.
        architecture: One of your own, from `metalrt.models.layers`, in place of the built-in ones.

    Raises:
        ValueError: It could not be run exactly. The message names the file and the cause.
        AllocationError: It is too large for the device.
    """
    loaded = load_network(source, device=device, quantize=quantize, architecture=architecture)
    try:
        sampling = Sampling(**loaded.sampling)  # type: ignore[arg-type]
    except (TypeError, ValueError) as error:
        raise ValueError(f"{loaded.files}: {error}") from None
    return Model(loaded.network, loaded.tokenizer, loaded.stop_tokens, sampling)
