"""Qwen4's n-gram embeddings: rows of a table that hashes of the last few tokens pick.

The table takes tens of GB and a token needs a few KB of it, so it stays in its file. The host reads
the rows for each pass, and the device does the rest.
"""

import itertools

import numpy as np

from metalrt import Buffer, ops
from metalrt.models import _layers as layers
from metalrt.models._checkpoints.tensors import Tensor
from metalrt.models._layers.conv import CausalConv

GGUF_KEYS = {
    "ngram_size": "ple.ngram_size",
    "heads_per_ngram": "ple.heads_per_ngram",
    "ple_conv_kernel_size": "ple.conv_kernel",
    "eos_token_id": "ple.eos_token_id",
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}
GGUF_TENSORS = {
    **{f"ple.{x}_proj": f"ple_{x}" for x in ("key", "value")},
    **{f"ple.{x}": f"ple_{x}" for x in ("norm_key", "norm_query", "norm_conv", "conv1d")},
}
_RANDOM_ROWS = 1009  # for each head of a table of random weights


def from_gguf(own: layers.Settings) -> dict[str, object]:
    """GGUF counts the layers from 0, and gives the length of one head's row."""
    if not (numbers := own.items("ple.layers", int)):
        return {}
    if numbers[1:]:
        own.refuse("ple.layers", "name one layer, since a file has one table")
    heads = (own.size("ple.ngram_size", least=2) - 1) * own.size("ple.heads_per_ngram")
    size = heads * own.size("embedding_length_per_layer_input")
    return {"ple_layer_ids": [numbers[0] + 1], "ple_embed_dim": size}


class Table:
    """One layer's table. Each head hashes the last 2 or more tokens into a range of its own."""

    def __init__(self, config: layers.Settings, root: layers.Weights, w: layers.Weights) -> None:
        longest, self.each = config.size("ngram_size", least=2), config.size("heads_per_ngram")
        heads = (longest - 1) * self.each
        size, spare = divmod(config.size("ple_embed_dim"), heads)
        if spare:
            config.refuse("ple_embed_dim", f"be the length of a row for each of {heads} heads")

        def constants(name: str, random: np.ndarray) -> np.ndarray:
            if w.container == "random":
                return random
            found = config.items(name, int) if name in config else w.integers(name, len(random))
            if len(found) != len(random) or not all(0 <= x < 2**63 for x in found):
                config.refuse(name, f"hold {len(random)} numbers of 63 bits")
            return np.array(found, np.int64)

        self.multipliers = constants("layer_multipliers", 2654435761 + 2 * np.arange(longest))
        self.sizes = constants("ngram_heads_vocab_sizes", np.full(heads, _RANDOM_ROWS))
        self.offsets = constants("ngram_heads_offsets", np.arange(heads) * _RANDOM_ROWS)
        needed = max(map(sum, zip(self.offsets.tolist(), self.sizes.tolist(), strict=True)))

        shards = (f"ngram_embedding.shard_{i}.weight" for i in itertools.count())
        names = list(itertools.takewhile(w.__contains__, shards)) or ["ngram_embedding.weight"]
        if w.container != "safetensors":
            w, names = root, ["per_layer_token_embd.weight"]
        self.shards = [w.tensor(name, (w.shape(name) or [needed])[0], size) for name in names]
        self.starts = np.cumsum([0] + [shard.shape[0] for shard in self.shards])
        if not self.sizes.all() or self.starts[-1] < needed:
            found = f"ends the table at {self.starts[-1]} rows"
            raise w.error(names[-1], f"{found}, but heads of {self.sizes.tolist()} need {needed}")
        if len({shard.format for shard in self.shards}) > 1:
            raise w.error(names[0], "must have one type with the table's other shards")

    def __call__(self, tokens: np.ndarray) -> np.ndarray:
        """The heads' rows side by side, for int64 [N, longest n-gram] with the newest first."""
        hashes = np.bitwise_xor.accumulate(tokens * self.multipliers, axis=1)[:, 1:]
        picked = hashes.repeat(self.each, axis=1) % self.sizes + self.offsets
        rows, places = np.unique(picked.ravel(), return_inverse=True)
        edges, first = np.searchsorted(rows, self.starts), self.shards[0]
        parts = zip(self.shards, self.starts, itertools.pairwise(edges.tolist()), strict=False)
        stored = [np.concatenate([_rows(x, rows[a:b] - at) for x, at, (a, b) in parts if a < b])]
        values = Tensor((len(rows), first.shape[1]), first.format, lambda _: stored).floats()
        return values[places].reshape(len(tokens), -1)


def _rows(table: Tensor, rows: np.ndarray) -> np.ndarray:
    if table.gather:
        return table.gather(rows)
    return np.concatenate([table.read(slice(row, row + 1))[0] for row in rows.tolist()])


class Tables:
    """A `HostInput`: the rows of each layer's table, side by side.

    Attributes:
        columns: Where each layer's are, by the layer's number.
    """

    def __init__(self, config: layers.Settings, s: layers.Sizes, weights: layers.Weights) -> None:
        numbers = sorted({number - 1 for number in config.items("ple_layer_ids", int)})
        if not all(0 <= i < s.layers for i in numbers):
            config.refuse("ple_layer_ids", f"name some of the layers 1..{s.layers}")
        ends, size = config.items("eos_token_id", int), config.size("ple_embed_dim")
        if numbers and not ends:
            config.refuse("eos_token_id", "name the token at which n-grams start anew")
        self.end, self.width = ends[0] if ends else 0, len(numbers) * size
        self.history = config.size("ngram_size") - 1
        self.columns = {i: slice(n * size, (n + 1) * size) for n, i in enumerate(numbers)}
        modules = (weights / "layers" / i / "ple" / "ple_embedding" for i in numbers)
        self.tables = [Table(config, weights, w) for w in modules]

    def __call__(self, windows: np.ndarray) -> np.ndarray:
        tokens = windows[:, ::-1].astype(np.int64)
        # An n-gram reaches back neither beyond the text's start nor beyond an end token.
        before = tokens[:, 1:]
        before[np.logical_or.accumulate((before < 0) | (before == self.end), axis=1)] = self.end
        return np.concatenate([table(tokens) for table in self.tables], axis=1)


class NGramLayer:
    """Adds a value made from the rows to each stream, as far as the stream agrees with their key.

    A convolution of those gated values over earlier tokens is added too.
    """

    def __init__(
        self, config: layers.Settings, s: layers.Sizes, w: layers.Weights, columns: slice
    ) -> None:
        self.columns, self.eps, width = columns, s.eps, config.size("hc_count") * s.hidden
        rows = {"key_proj": width, "value_proj": s.hidden}
        self.project = layers.Linear(w.matrix(columns.stop - columns.start, **rows))
        self.key_gain, self.query_gain, self.conv_gain = (
            w.norm(f"norm_{x}", width).reshape(-1, s.hidden) for x in ("key", "query", "conv")
        )
        # The convolution is dilated, which is a longer one with zeros between its taps.
        count, step = config.size("ple_conv_kernel_size", 4, most=64), config.size("ngram_size")
        taps = np.zeros((width, (count - 1) * step + 1), np.float32)
        taps[:, ::step] = w.values("conv1d.weight", width, count)
        self.conv = CausalConv(w.upload(taps), "silu")
        self.caches = self.conv.caches

    def __call__(self, x: Buffer, ctx: layers.Context, residual: Buffer | None = None) -> Buffer:
        assert ctx.from_host is not None
        rows, size = x.shape[:2], x.shape[3]
        projected = self.project(ctx.from_host[..., self.columns]).reshape(*rows, -1, size)
        key = ops.rms_norm(projected[:, :, :-1], self.key_gain, eps=self.eps)
        query = ops.rms_norm(x, self.query_gain, eps=self.eps)
        scores = ops.elementwise(key, times=query, sum_axis=-1)[..., None]
        logits = ops.elementwise(scores, "signed_sqrt", input_scale=size**-0.5)
        gated = ops.elementwise(logits, "sigmoid", times=projected[:, :, -1:])
        normed = ops.rms_norm(gated, self.conv_gain, eps=self.eps).reshape(*rows, -1)
        y = ops.add(gated, self.conv(normed, ctx).reshape(x.shape), out=gated)
        return y if residual is None else ops.add(y, residual, out=y)
