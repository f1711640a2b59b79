"""From a chat's messages to its tokens, when only the last message is new."""

import itertools
import tempfile
from pathlib import Path

from benchmarks.harness import Case, Row, Timed, compare
from metalrt import models
from tests.models.text.support import smol_folder, template


class History(Case):
    """About 32,768 tokens of SmolLM2's vocabulary, under Qwen3.5's template."""

    def __init__(self, dev, messages):
        from transformers import PreTrainedTokenizerFast

        super().__init__(dev)
        with tempfile.TemporaryDirectory() as scratch:
            folder = smol_folder(Path(scratch), chat_template=template("Qwen3.5-4B"))
            self.ours = models.load_tokenizer(folder)
            self.theirs = PreTrainedTokenizerFast.from_pretrained(folder)
        words = [text for i in range(8000) if (text := self.ours.decode([i]))[1:].isalpha()]
        words = [word for word in words if word.startswith(" ")]
        self.history = [
            {"role": role, "content": "".join(self.rng.choice(words, 32768 // messages - 5))}
            for role in ("user", "assistant") * (messages // 2)
        ]
        self.numbers = itertools.count()

    def _turn(self):
        return [*self.history, {"role": "user", "content": f"Question {next(self.numbers)}"}]

    def _theirs(self, turn):
        return self.theirs.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)

    def _timed(self, tokenise):
        def verify():
            turn = self._turn()
            assert tokenise(turn) == self._theirs(turn)

        return Timed(lambda: tokenise(self._turn()), verify, "host")

    def metalrt(self):
        return self._timed(self.ours.chat)

    def transformers(self):
        return self._timed(self._theirs)


test_history = compare(
    History,
    Row("Tokenise a 32,768-token history of 20 messages", {"messages": 20}, {"transformers": 2}),
    Row("Tokenise a 32,768-token history of 200 messages", {"messages": 200}, {"transformers": 2}),
)
