"""Token masks for one run under a constraint, for its next token and for each of its drafts."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from metalrt._plan.layout import ceil_div
from metalrt.models._constraint.constraint import Constraint, limits
from metalrt.models._constraint.thinking import Stage, Stages, Thinking
from metalrt.models._constraint.vocabulary import Vocabulary
from metalrt.models._prefix import common_length
from metalrt.models._text import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

_Function: TypeAlias = Callable[[list[int]], ArrayLike]


class _AfterThinking(NamedTuple):
    constraint: Constraint | _Function
    thinking: Thinking


AnyConstraint: TypeAlias = Constraint | _Function | _AfterThinking


def after_thinking(
    constraint: AnyConstraint, tokenizer: Tokenizer, prompt: Sequence[int], header: bool = True
) -> AnyConstraint:
    """The constraint, made to bind only after any reasoning that follows a chat's tokens.

    Without `header`, a model with channels is bound from where its message names the channel.
    """
    if isinstance(constraint, _AfterThinking):
        return constraint
    thinking = Thinking.after(tokenizer, prompt, header)
    return constraint if thinking is None else _AfterThinking(constraint, thinking)


def _packed(allowed: np.ndarray) -> np.ndarray:
    """bool [vocabulary] as a bit mask."""
    bits = np.packbits(allowed, bitorder="little")
    return np.append(bits, np.zeros(-len(bits) % 4, np.uint8)).view(np.uint32)


def _has(mask: np.ndarray, token: int) -> bool:
    return 0 <= token < 32 * len(mask) and bool(mask.item(token // 32) >> token % 32 & 1)


def _allow(mask: np.ndarray, tokens: Iterable[int]) -> None:
    for token in tokens:
        mask[token // 32] |= 1 << token % 32


class _FunctionMasks:
    """Masks from a user's function, which decides about stop tokens too."""

    costly = False

    def __init__(self, function: _Function, vocabulary: int) -> None:
        self._function, self._shape = function, (vocabulary,)

    def after(self, tokens: list[int]) -> np.ndarray:
        allowed = np.asarray(self._function(tokens))
        if allowed.dtype != bool or allowed.shape != self._shape:
            got = f"{allowed.dtype} {list(allowed.shape)}"
            raise ValueError(f"a constraint must return bool {list(self._shape)}, got {got}")
        return _packed(allowed)


class _GrammarMasks:
    """Masks from llguidance's parser, which advances or rolls back to the given tokens."""

    def __init__(
        self, lark: str, tokenizer: Tokenizer, size: int, stops: frozenset[int], others: np.ndarray
    ) -> None:
        from llguidance import LLMatcher

        self._tokenizer = tokenizer  # the vocabulary refers to it only weakly
        self._vocabulary = Vocabulary.of(tokenizer, size)
        self._stops, self._others = stops, others
        self._named_stops = stops & self._vocabulary.markup
        self.words = np.zeros(ceil_div(size + 1, 32), np.uint32)
        self.costly = False  # whether the next mask is likely to take a long walk of the trie
        grammar = LLMatcher.grammar_from_lark(lark)
        self._fresh = LLMatcher(self._vocabulary.trie, grammar, log_level=0, limits=limits())
        _check(self._fresh)
        # A parser and the tokens that it has taken. This is None while either changes, so after
        # an interruption the next call starts afresh.
        self._state: tuple[LLMatcher, list[int]] | None = None

    def parser_after(self, tokens: list[int]) -> "LLMatcher | None":
        """None if the grammar forbids the tokens."""
        state, self._state = self._state, None
        parser, taken = state or (self._fresh.deep_copy(), [])
        kept = len(taken) if tokens[: len(taken)] == taken else common_length(taken, tokens)
        # Lexemes with `stop` or `max_tokens` cannot roll back.
        if parser.is_error() or (kept < len(taken) and not parser.rollback(len(taken) - kept)):
            parser, kept = self._fresh.deep_copy(), 0
        if kept < len(tokens):
            kept += parser.try_consume_tokens(tokens[kept:])
        _check(parser)
        self._state = parser, tokens[:kept]
        return parser if kept == len(tokens) else None

    def after(self, tokens: list[int]) -> np.ndarray:
        if (parser := self.parser_after(tokens)) is None:
            return np.zeros_like(self._others)
        last = self.words.tobytes()
        parser.unsafe_compute_mask_ptr(self.words.ctypes.data, self.words.nbytes)
        _check(parser)
        # Free text has one wide mask, which the parser keeps. Near a limit, each is another.
        wide = 8 * np.count_nonzero(self.words) > len(self.words)
        self.costly = bool(wide) and self.words.tobytes() != last
        mask: np.ndarray = self.words[: len(self._others)] & self._others
        if parser.is_accepting():
            _allow(mask, self._stops)
        # A grammar may name a stop token as its own last one.
        named = [token for token in self._named_stops if _has(self.words, token)]
        _allow(mask, (token for token in named if self._accepts([*tokens, token])))
        return mask

    def _accepts(self, tokens: list[int]) -> bool:
        return (parser := self.parser_after(tokens)) is not None and parser.is_accepting()

    def complete(self, tokens: list[int]) -> bool:
        return self._accepts(tokens) and not (self.after(tokens) & self._others).any()


def _check(parser: "LLMatcher") -> None:
    if parser.is_error():
        # The parser calls back for the tokens of forced text, and turns an exception into its own.
        if "KeyboardInterrupt" in (error := parser.get_error()):
            raise KeyboardInterrupt
        reason = error.replace("<non-verbose/>", "").replace("NoExtensionBias", "no token fits")
        raise ValueError(f"the constraint failed: {reason.strip():.400}")


class Matcher:
    """Gives the tokens that a constraint allows. Calls may come with any tokens in any order.

    Attributes:
        ends_run: Whether the run has no stop token, and so must end where `complete` says.
    """

    def __init__(
        self,
        masks: _FunctionMasks | _GrammarMasks,
        stages: Stages | None,
        stops: frozenset[int],
        others: np.ndarray,
    ) -> None:
        self._masks, self._stages, self._stops, self._others = masks, stages, stops, others
        self.ends_run = isinstance(masks, _GrammarMasks) and not stops

    def fill(self, generated: list[int], drafts: list[int], masks: np.ndarray) -> int:
        """Writes bit masks, int32 [R, words]: row r is for after `generated + drafts[:r]`.

        Returns how many tokens the round may keep. That is all R, unless the drafts lead to where
        nothing can follow. Rows after a draft that is forbidden, or is a stop, allow any token.
        """
        tokens, rows = generated + drafts, masks.view(np.uint32)
        if self._stages:
            self._stages.follow(tokens)
        for row, draft in enumerate([*drafts, -1]):
            mask = self._after(tokens, len(generated) + row)
            if not mask.max():
                if row == 0:
                    raise ValueError(f"the constraint allows nothing after {len(generated)} tokens")
                masks[row:] = -1
                return row
            rows[row] = mask
            if draft in self._stops or not _has(mask, draft):
                break
        masks[row + 1 :] = -1
        return len(masks)

    def complete(self, generated: list[int]) -> bool:
        """Whether the text is whole, and only a stop token could follow."""
        answer, masks = self._answer(generated), self._masks
        return answer is not None and isinstance(masks, _GrammarMasks) and masks.complete(answer)

    def _answer(self, generated: list[int]) -> list[int] | None:
        """The tokens since the constraint began to bind, if it alone says what comes next."""
        if self._stages:
            self._stages.follow(list(generated))
        _, markup, start = self._stage(len(generated))
        return None if start is None or markup else generated[start:]

    def _stage(self, length: int) -> Stage:
        return self._stages.at(length) if self._stages else Stage(start=0)

    def _after(self, tokens: list[int], length: int) -> np.ndarray:
        free, markup, start = self._stage(length)
        if free:
            return self._others
        # Tokens that may be the start of markup need not be ones that the constraint allowed.
        if start is None or (markup and not self._obeys(tokens[start:length])):
            mask = np.zeros_like(self._others)
        else:
            mask = self._masks.after(tokens[start:length])
        _allow(mask, markup)
        return mask

    def _obeys(self, tokens: list[int]) -> bool:
        return all(_has(self._masks.after(tokens[:i]), token) for i, token in enumerate(tokens))


@functools.cache
def _executor(process: int) -> "LLExecutor":
    """One for each process, since a forked child has none of its parent's threads."""
    from llguidance import LLExecutor

    return LLExecutor()


def compute_together(runs: Sequence[tuple[Matcher, list[int]]]) -> None:
    """Computes the masks after these runs' tokens on several threads, ahead of their `fill`.

    Most masks take less time than waking a thread, so it waits for two that may take a millisecond.
    Each parser keeps its last mask, so `fill` then only copies it, and also reports any failure.
    """
    if sum(matcher._masks.costly for matcher, _ in runs) < 2:
        return
    parsers = []
    for matcher, generated in runs:
        masks, answer = matcher._masks, matcher._answer(generated)
        with contextlib.suppress(ValueError):
            if isinstance(masks, _GrammarMasks) and answer is not None:
                parsers.append(masks.parser_after(answer))
                words = len(masks.words)
    # Forced text calls back into Python, for which the threads would queue.
    if tasks := [(p, row) for row, p in enumerate(parsers) if p and not p.compute_ff_bytes()]:
        rows = np.empty((len(parsers), words), np.uint32)
        executor = _executor(os.getpid())
        executor.unsafe_compute_mask_ptr(tasks, rows.ctypes.data, rows[0].nbytes, len(rows))


def open_matcher(
    constraint: AnyConstraint,
    tokenizer: Callable[[], Tokenizer | None],
    vocabulary: int,
    stops: frozenset[int],
) -> Matcher:
    """A matcher for one run. `tokenizer` is called only if the constraint needs one."""
    stages = None
    if isinstance(constraint, _AfterThinking):
        stages, constraint = Stages(constraint.thinking), constraint.constraint
    stops = frozenset(token for token in stops if token < vocabulary)
    allowed = np.ones(vocabulary, bool)
    allowed[list(stops)] = False
    others = _packed(allowed)
    if callable(constraint):
        return Matcher(_FunctionMasks(constraint, vocabulary), stages, stops, others)
    if not isinstance(constraint, Constraint):
        got = type(constraint).__name__
        raise TypeError(f"constraint must be a Constraint or a function, got {got}")
    if (text := tokenizer()) is None:
        raise ValueError("a Constraint needs a tokenizer, and this model has none")
    masks = _GrammarMasks(constraint._lark, text, vocabulary, stops, others)
    return Matcher(masks, stages, stops, others)
