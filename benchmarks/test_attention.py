"""Attention as a model calls it: paged float16 caches, RoPE with norms, and the store included."""

import numpy as np

from benchmarks.harness import Case, Row, Timed, assert_close, compare
from metalrt import Batch, ops, reference
from metalrt._cases import map_arrays

_PAGE = 64
_SHAPES = {  # H, Hkv, d, and the elements that RoPE turns
    "9/3 x 64": (9, 3, 64, 64),
    "64/8 x 64": (64, 8, 64, 64),
    "32/8 x 128": (32, 8, 128, 128),
    "8/2 x 256": (8, 2, 256, 64),
    "16/4 x 256": (16, 4, 256, 64),
    "24/4 x 256": (24, 4, 256, 64),
    "24/2 x 256": (24, 2, 256, 64),
    "16/2 x 512": (16, 2, 512, 512),
}


class Attention(Case):
    """`tokens` new rows end a sequence of `keys`, in a context of 32,768.

    The calls go round several layers' caches, since a model's weights evict them between tokens.
    Peers get keys that are turned and stored already, and do only the attention itself.
    """

    matrix = True

    def __init__(self, dev, heads, tokens, keys, blocks=0):
        super().__init__(dev)
        count, kv_count, dim, turned = _SHAPES[heads]
        self.q, self.k, self.v = (
            self.rng.standard_normal((1, tokens, n, dim), np.float32)
            for n in (count, kv_count, kv_count)
        )
        self.cache = self.rng.standard_normal((2, keys // _PAGE, _PAGE, kv_count, dim), np.float32)
        self.cache = self.cache.astype(np.float16)
        table = np.full((1, 32_768 // _PAGE), -1, np.int32)
        table[0, : keys // _PAGE] = self.rng.permutation(keys // _PAGE)
        gains = np.ones(dim, np.float32)
        frequencies = np.geomspace(1, 1e-6, turned // 2, dtype=np.float32)
        self.start = np.array([keys - tokens], np.int32)
        self.options = {
            "page_table": table,
            "rope": ops.Rope(frequencies, q_norm=gains, k_norm=gains),
            "batch": Batch(slots=np.zeros(1, np.int32), lengths=np.full(1, tokens, np.int32)),
        }
        self.layers = min(max((128 << 20) // self.cache.nbytes, 1), 32) if tokens <= 16 else 1
        self.bytes = self.cache.nbytes + 2 * self.q.nbytes
        self.footprint = self.layers * self.bytes
        self.flops = 2 * tokens * (2 * keys - tokens) * count * dim
        if blocks:
            lists = [self.rng.permutation((keys - tokens) // 4)[:blocks] for _ in range(tokens)]
            self.options |= {"blocks": np.array([lists], np.int32), "block_size": 4}
            read = min(4 * blocks * tokens, keys)
            self.bytes = self.cache.nbytes * read // keys + 2 * self.q.nbytes
            self.footprint, self.flops = (
                self.layers * self.bytes,
                16 * tokens * blocks * count * dim,
            )

    def _expected(self, rope):
        """The caches after the call, and the result's last row."""
        cache, new = self.cache.copy(), (self.q, self.k, self.v)
        options = {"page_table": self.options["page_table"], "rope": rope}
        reference.attention(*new, *cache, self.start, **options, outputs=False)
        if "blocks" in self.options:
            options |= {"blocks": self.options["blocks"][:, -1:], "block_size": 4}
        last, position = (x[:, -1:] for x in new), self.start + self.q.shape[1] - 1
        return cache, reference.attention(*last, *cache, position, **options)

    def metalrt(self):
        new, start, options = map_arrays(
            self.put, ((self.q, self.k, self.v), self.start, self.options)
        )
        caches = [[self.put(x) for x in self.cache] for _ in range(self.layers)]
        y = ops.attention(*new, *caches[0], start, **options)

        def call():
            for cache in caches:
                ops.attention(*new, *cache, start, **options, out=y)

        def verify():
            call()
            assert_close(np.array(y)[:, -1:], self._expected(self.options["rope"])[1], 1e-2)

        return Timed(call, verify, calls=self.layers)

    def _plain(self, dtype):
        """q, keys and values as [1, heads, tokens, d], and the result's last row, without RoPE."""
        stored, expected = self._expected(None)
        pages = self.options["page_table"][0, : self.cache.shape[1]]
        caches = (x[pages].reshape(1, -1, *x.shape[2:]) for x in stored)
        arrays = [x.swapaxes(1, 2).astype(dtype, order="C") for x in (self.q, *caches)]
        return arrays, expected.swapaxes(1, 2)

    def pytorch(self):
        import torch
        from torch.nn.attention.bias import causal_lower_right

        (q, *cache), expected = self._plain(np.float32 if self.dev.kind == "cpu" else np.float16)
        mask = causal_lower_right(q.shape[2], cache[0].shape[2]) if q.shape[2] > 1 else None
        q, attend = self.torch_tensor(q), torch.nn.functional.scaled_dot_product_attention
        caches = [[self.torch_tensor(x) for x in cache] for _ in range(self.layers)]

        def call():
            return [attend(q, *cache, mask, enable_gqa=True) for cache in caches][-1]

        def verify():
            assert_close(call()[:, :, -1:], expected, 1e-2)

        return Timed(call, verify, "torch", self.layers)

    def mlx(self):
        import mlx.core as mx

        (q, *cache), expected = self._plain(np.float16)
        q, attend = self.mlx_array(q), mx.fast.scaled_dot_product_attention
        caches = [[self.mlx_array(x) for x in cache] for _ in range(self.layers)]

        def call():
            return [attend(q, *cache, scale=q.shape[3] ** -0.5, mask="causal") for cache in caches]

        def verify():
            assert_close(call()[-1][:, :, -1:], expected, 1e-2)

        return Timed(call, verify, "mlx", self.layers)


def _row(heads, tokens, keys, cpu=True):
    name = f"Attention {heads}, {tokens} of {keys:,} keys"
    shape, pytorch = {"heads": heads, "tokens": tokens, "keys": keys}, {"pytorch": None}
    return Row(name, shape, pytorch if cpu else None, pytorch, {"mlx": None})


def _sparse(tokens, keys, cpu=None):
    """As in Qwen4: each token lists 512 blocks of 4."""
    shape = {"heads": "24/2 x 256", "tokens": tokens, "keys": keys, "blocks": 512}
    return Row(f"Sparse attention, {tokens} of {keys:,} keys", shape, cpu, {}, {})


test_attention = compare(
    Attention,
    _row("9/3 x 64", 1, 256),
    _row("9/3 x 64", 512, 512),
    _row("32/8 x 128", 1, 2048),
    _row("8/2 x 256", 1, 128),
    _row("8/2 x 256", 1, 8192),
    _row("24/4 x 256", 8, 2048),
    _row("16/4 x 256", 512, 512),
    *(_row("32/8 x 128", tokens, 2048, cpu=False) for tokens in (3, 12, 24, 40, 100, 2048)),
    _row("32/8 x 128", 2048, 16_384, cpu=False),
    _row("24/4 x 256", 1, 8192, cpu=False),
    _row("24/4 x 256", 2048, 16_384, cpu=False),
    *(_row(heads, 1, 2048) for heads in ("64/8 x 64", "16/2 x 512")),
    *(_row(heads, 512, 4096, cpu=False) for heads in ("64/8 x 64", "16/2 x 512")),
    _sparse(1, 4096, cpu={}),
    _sparse(1, 32_768),
    _sparse(512, 32_768),
)
