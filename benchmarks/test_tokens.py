"""Whole models: a decoded token, a window of 8 rows, a prefill, and many sequences at once."""

import contextlib
import functools

import numpy as np

from benchmarks.checkpoints import H100, gguf_file, model_of, product_flops
from benchmarks.harness import Case, Row, Timed, assert_close, compare
from metalrt import models
from metalrt._cases import relative_error
from scripts import fetch
from tests.models import checkpoints

_SMOL = "SmolLM2-135M"
_GROWTH = 256  # tokens, after which a sequence starts again
# Each engine rounds its activations, and many layers of random weights magnify that.
_AGREEMENT = 0.1


class Tokens(Case):
    """`rows` tokens a call for each sequence, after `keys` of them. One row is decoded greedily."""

    matrix = quantised = True

    def __init__(self, dev, name, kind, rows=1, sequences=1, keys=8, from_file=True):
        super().__init__(dev)
        self.name, self.kind, self.rows, self.sequences = name, kind, rows, sequences
        self.model = model_of(dev, name, kind, from_file)
        network = self.model._network
        self.most = min(network.vocabulary - sequences, 40_000)
        self.ids = self.rng.integers(100, self.most, keys + rows).tolist()
        self.prefix, self.context = self.ids[:keys], keys + max(_GROWTH, rows) + 1
        self.bytes = network.token_bytes
        self.flops = product_flops(
            network, sequences * rows, sequences * (rows if rows <= 16 else 1)
        )

    @functools.cached_property
    def expected(self):
        """The logits after a few tokens, by the one-row kernels."""
        sequence = self.model.decoder(context=32).sequence()
        return [sequence.feed([token]) for token in self.ids[:9]][-1]

    def _forks(self):
        """For ever: new sequences that hold the prefix."""
        decoder = self.model.decoder(self.sequences + 1, self.context)
        base = decoder.sequence()
        if self.prefix:
            base.feed(self.prefix)
        while True:
            forks = [base.fork() for _ in range(self.sequences)]
            yield decoder, forks
            for fork in forks:
                fork.close()

    def _calls(self):
        new = self.ids[len(self.prefix) :]
        for decoder, forks in self._forks():
            if self.rows > 1:
                for _ in range(max(_GROWTH // self.rows, 1)):
                    new[0] = (new[0] + 1) % self.most  # so that the prefix cache has not seen them
                    yield forks[0].feed(new, all_logits=self.rows <= 16)
                continue
            for index, fork in enumerate(forks):
                fork.start([self.ids[-1] + index], _GROWTH, stop=[])
            decoder.step()  # the prompts' tokens
            while not forks[0].done:
                yield decoder.step()

    def metalrt(self):
        calls, count = self._calls(), 1 if self.dev.kind == "cpu" or self.rows > 1 else 32

        def call():
            for _ in range(count):
                next(calls)

        def verify():
            logits = self.model.decoder(context=32).sequence().feed((self.ids * 3)[:24], True)
            assert_close(logits[8], self.expected, _AGREEMENT)
            if self.name == _SMOL:
                tokens, exact = checkpoints.smollm2_expected(self.kind)
                ours = self.model.decoder(context=len(tokens)).sequence().feed(tokens, True)
                assert relative_error(ours, exact) < _AGREEMENT
            call()

        return Timed(call, verify, calls=count, capturable=False)

    def llama_cpp(self):
        from benchmarks.llama_peer import Llama

        path, new = gguf_file(self.name, self.kind), self.ids[len(self.prefix) :]
        peer = Llama(path, self.dev, self.sequences, self.context)

        def call():
            if peer.length + self.rows > self.context:
                peer.clear()
            if not peer.length and self.prefix:
                peer.feed(self.prefix)
            peer.feed(new, all_logits=self.rows <= 16)

        def verify():
            assert_close(peer.feed(self.ids[:9]), self.expected, _AGREEMENT)
            peer.clear()
            call()

        return Timed(call, verify, "host")


_PHASES = {
    "decode": ({}, 1.3),
    "decode at 8192 keys": ({"keys": 8192}, None),
    "8 rows": ({"rows": 8}, 1.5),
    "prefill 512": ({"rows": 512, "keys": 0}, 1.3),
    "prefill 24": ({"rows": 24}, None),
    "prefill 32,768": ({"rows": 32_768, "keys": 0}, None),
}


def _rows(name, kind, on_cpu, times=(), targets=()):
    """`times` are llama.cpp's milliseconds on an H100 for the first phases, where H100 has none."""
    stated = dict(zip(_PHASES, zip(times, targets, strict=True), strict=False))
    stated |= H100.get(name, {}) if kind == "Q4_K" else {}
    for phase, (shape, target) in _PHASES.items():
        on_a_mac, (time, gpu_target) = on_cpu and target, stated.get(phase, (None, None))
        yield Row(
            f"{name} {kind}, {phase}",
            {"name": name, "kind": kind, **shape},
            cpu={"llama_cpp": target} if on_a_mac else None,
            metal={"llama_cpp": None} if on_a_mac else None,
            cuda={} if time else None,
            stated=time and ("H100", "llama_cpp", time / 1e3, gpu_target),
        )


def _between(name):
    """Sizes that nothing was tuned for."""
    for rows in (3, 12, 40, 100):
        shape = {"name": name, "kind": "Q4_K", "rows": rows}
        yield Row(f"{name} Q4_K, a feed of {rows}", shape, cuda={})


def _batch(name, count):
    shape, peer = {"name": name, "kind": "Q4_K", "sequences": count}, {"llama_cpp": None}
    return Row(f"{name} Q4_K, {count} sequences", shape, cpu=peer, metal=peer, cuda={})


def _longer(phase, devices, **shape):
    """Ten times a usual row's prompt or context."""
    shape |= {"name": "Qwen3.5-0.8B", "kind": "Q4_K"}
    return Row(f"Qwen3.5-0.8B Q4_K, {phase}", shape, **{kind: {} for kind in devices})


def _format(kind):
    shape = {"name": "Qwen3.5-4B", "kind": kind, "from_file": False}
    return Row(f"Qwen3.5-4B {kind}, decode", shape, cpu={}, metal={}, cuda={})


test_tokens = compare(
    Tokens,
    *_rows(_SMOL, "Q8_0", True),
    *_rows(_SMOL, "Q4_0", True),
    *_rows("Qwen3.5-0.8B", "Q8_0", True, (1.70, 1.78, 2.60, 15.4), (1.8, 1.8, 1.8, 1.5)),
    *_rows("Qwen3.5-0.8B", "Q4_K", True, (1.43, 1.53), (2.5, 1.8)),
    *_between("Qwen3.5-0.8B"),
    *(_batch("Qwen3.5-0.8B", count) for count in (8, 32)),
    _longer("prefill 5120", ("cpu", "cuda", "metal"), rows=5120, keys=0),
    _longer("decode at 5120 keys", ("cpu",), keys=5120),
    _longer("decode at 81,920 keys", ("cuda", "metal"), keys=81_920),
    *_rows("Qwen3.5-4B", "Q4_K", True, (3.37, 3.51, 3.78, 41.2), (1.6, 1.6, 1.2, 1.2)),
    *map(_format, ("Q6_K", "IQ4_XS", "MLX4", "BF16")),
    *_rows("Qwen3-4B", "Q4_K", False),
    *_between("Qwen3-4B"),
    *_rows("Qwen3.5-35B-A3B", "Q4_K", False, (3.83, 4.04), (2.4, 1.6)),
    *_rows("Qwen3.5-27B", "Q4_K", False, (12.1, 12.3), (1.9, 1.4)),
)

_PASSAGE = (
    "The harbour lights came on one by one as the last ferry crossed the bay. Its passengers, "
    "tired from a day among the islands, watched gulls circle the mast and spoke of supper. On the "
    "quay an old man coiled a rope, counted the crates of fish, and wrote a number in his damp "
    "notebook before walking slowly up the hill to a house with green shutters."
)


class Lookup(Case):
    """SmolLM2 answers in 64 tokens, with drafts from its own text and without."""

    def __init__(self, dev, question):
        super().__init__(dev)
        self.model = model_of(dev, _SMOL, "Q8_0")
        self.ids = self.model.tokenizer.chat([{"role": "user", "content": question}])

    def _timed(self, draft):
        base = self.model.decoder(2, len(self.ids) + 64, draft).sequence()
        base.feed(self.ids)

        def call():
            fork = base.fork()
            tokens = list(fork.generate([], 64, stop=[]))
            fork.close()
            return tokens

        def verify():
            plain = self.model.decoder(context=512).sequence().generate(self.ids, 64, stop=[])
            same = np.equal(call(), list(plain))
            assert same.all() if self.dev.kind == "cpu" else same[:8].all()

        return Timed(call, verify, calls=64, capturable=False)

    def metalrt(self):
        return self._timed("lookup")

    def without_drafts(self):
        return self._timed(None)


def _lookup(task, question, target):
    shape, name = {"question": question}, f"{_SMOL} Q8_0, {task} with lookup"
    return Row(name, shape, cpu={"without_drafts": target}, metal={"without_drafts": None})


test_lookup = compare(
    Lookup,
    _lookup("copying", f"Repeat this text word for word:\n\n{_PASSAGE}", 1.5),
    _lookup("prose", "Why is the sky blue?", 1 / 1.05),
)


class Prediction(Case):
    """A round with 3 drafts from the model's own head, beside a plain round.

    The depth is held at 3, since random weights' drafts fail and the decoder would give them up.
    """

    def __init__(self, dev, name):
        super().__init__(dev)
        self.model = model_of(dev, name, "Q4_K", from_file=False)
        self.ids = self.rng.integers(100, 40_000, 8).tolist()

    def _timed(self, draft):
        decoder = self.model.decoder(context=len(self.ids) + _GROWTH, draft=draft)
        if draft:
            decoder._runner.depth.rows = lambda _: 4

        def rounds():
            while True:
                with decoder.sequence() as sequence:
                    sequence.start(self.ids, _GROWTH, stop=[])
                    decoder.step()  # the prompt's token
                    while not sequence.done:
                        yield decoder.step()[sequence]

        calls, count = rounds(), 1 if self.dev.kind == "cpu" else 32
        # The first round measures the costs and captures its graph.
        tokens = [token for _ in range(4) for token in next(calls)]

        def verify():
            assert decoder.stats.drafted == (12 if draft else 0)
            plain = self.model.decoder(context=32).sequence()
            list(plain.generate(self.ids, 1, stop=[]))
            for token in tokens:  # each is the best, but for rounding
                logits = np.array(plain.feed([]))
                assert logits[token] > logits.max() - 0.5
                plain.feed([token])

        def call():
            for _ in range(count):
                next(calls)

        return Timed(call, verify, calls=count, capturable=False)

    def metalrt(self):
        return self._timed("mtp")

    def plain_token(self):
        return self._timed(None)


test_mtp = compare(
    Prediction,
    Row(
        "Qwen3.5-4B Q4_K, a round of mtp with 3 drafts",
        {"name": "Qwen3.5-4B"},
        cpu={"plain_token": 1 / 2.2},
        cuda={"plain_token": 1 / 1.8},
        metal={"plain_token": None},
    ),
)


class Mlx(Case):
    """SmolLM2 as mlx-lm quantises it, decoded by both."""

    def __init__(self, dev):
        import mlx_lm

        super().__init__(dev)
        folder = fetch.CACHE / f"{_SMOL}-MLX4"
        fetch.once(folder, lambda to: mlx_lm.convert(checkpoints.SMOLLM2, str(to), quantize=True))
        self.folder, self.model = folder, models.load(folder, device=dev)
        self.ids = self.model.tokenizer.chat([{"role": "user", "content": "Tell me a story."}])
        self.bytes = self.model._network.token_bytes

    def _timed(self, generate, framework):
        def verify():
            logits = self.model.decoder(context=64).sequence().feed(self.ids)
            assert logits[next(generate())] > logits.max() - 0.5

        return Timed(lambda: list(generate()), verify, framework, _GROWTH, capturable=False)

    def metalrt(self):
        decoder = self.model.decoder(context=512)

        def generate():
            with contextlib.closing(decoder.sequence()) as sequence:
                yield from sequence.generate(self.ids, _GROWTH, stop=[])

        return self._timed(generate, "metalrt")

    def mlx_lm(self):
        import mlx.core as mx
        from mlx_lm import load
        from mlx_lm.generate import generate_step

        model, _ = load(self.folder)

        def generate():
            steps = generate_step(mx.array(self.ids), model, max_tokens=_GROWTH)
            return (token for token, _ in steps)

        return self._timed(generate, "host")


test_mlx = compare(Mlx, Row(f"{_SMOL} MLX 4-bit, 256 tokens", metal={"mlx_lm": None}))
