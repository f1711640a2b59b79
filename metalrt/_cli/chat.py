"""A conversation on the terminal."""

import sys
from collections.abc import Callable, Mapping

import prompt_toolkit
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

from metalrt import models
from metalrt._cli.answers import show
from metalrt._cli.terminal import complain, note

Messages = list[Mapping[str, object]]

_KEYS = "Alt-Enter: a new line; /new: start again; Ctrl-C: stop an answer; Ctrl-D: end the chat"


class Chat:
    """The messages so far. `generate` answers them, and `length` counts their tokens."""

    def __init__(
        self,
        generate: Callable[[Messages], models.Answer],
        length: Callable[[Messages], int],
        context: int,
        max_tokens: int | None,
    ) -> None:
        self._generate, self._length = generate, length
        self._context, self._max_tokens = context, max_tokens
        self.turns: Messages = []

    def say(self, text: str) -> None:
        """Prints the answer. After a ValueError the conversation is as it was."""
        turns = self._fitting([*self.turns, {"role": "user", "content": text}])
        answer = self._generate(turns)
        if dropped := (len(self.turns) + 1 - len(turns)) // 2:
            note(
                f"the context of {self._context} tokens is full; earliest turns dropped: {dropped}"
            )
        try:
            show(answer, self._max_tokens)
        except KeyboardInterrupt:
            print(flush=True)
            note("interrupted")
        self.turns = [*turns, answer.message]

    def _fitting(self, turns: Messages) -> Messages:
        """Drops the oldest turns when the context is nearly full.

        That invalidates the cache, so it frees half of the context at once.
        """
        if len(turns) > 1 and self._length(turns) >= self._context - self._context // 8:
            while len(turns) > 1 and self._length(turns) > self._context // 2:
                turns = turns[2:]
        return turns


def _line_editor() -> prompt_toolkit.PromptSession[str]:
    keys = KeyBindings()

    @keys.add("enter")
    @keys.add("c-j")
    def _(event: KeyPressEvent) -> None:
        # Some terminals do not mark a paste. Its newlines then show by the keys that wait behind.
        if any(press.key != Keys.CPRResponse for press in event.key_processor.input_queue):
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    screen = create_output(sys.stdout if sys.stdout.isatty() else sys.stderr)
    return prompt_toolkit.PromptSession("> ", multiline=True, key_bindings=keys, output=screen)


def converse(chat: Chat) -> None:
    editor = _line_editor()
    note(_KEYS)
    while True:
        try:
            print(file=sys.stderr)
            text = editor.prompt().strip()
            if text == "/new":
                chat.turns = []
            elif text:
                chat.say(text)
        except KeyboardInterrupt:
            note(_KEYS)
        except EOFError:
            return
        except ValueError as error:
            complain(error)
