"""From a GGUF file in the file cache to the logits of a first token."""

from benchmarks.checkpoints import gguf_file
from benchmarks.harness import Case, Row, Timed, assert_close, compare
from metalrt import models

_TOKEN = [1000]
_AGREEMENT = 0.1  # each engine rounds its activations


class Loading(Case):
    """The token counts, since an engine that maps its file reads the weights only then."""

    def __init__(self, dev, name, kind):
        super().__init__(dev)
        self.path = gguf_file(name, kind)
        self.expected = self._first_logits()

    def _first_logits(self):
        return models.load(self.path, device=self.dev).decoder(context=256).sequence().feed(_TOKEN)

    def _timed(self, call):
        return Timed(call, lambda: assert_close(call(), self.expected, _AGREEMENT), "host")

    def metalrt(self):
        return self._timed(self._first_logits)

    def llama_cpp(self):
        from benchmarks.llama_peer import Llama

        def call():
            peer = Llama(self.path, self.dev, 1, 256)
            return peer.feed(_TOKEN).copy()

        return self._timed(call)


def _row(name, kind):
    peer = {"llama_cpp": None}
    return Row(f"{name} {kind}, loading", {"name": name, "kind": kind}, cpu=peer, metal=peer)


test_loading = compare(
    Loading, _row("SmolLM2-135M", "Q8_0"), _row("Qwen3.5-0.8B", "Q4_K"), _row("Qwen3.5-4B", "Q4_K")
)
