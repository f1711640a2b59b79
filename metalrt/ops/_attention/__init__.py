"""Softmax attention over a KV cache, with RoPE."""

from metalrt.ops._attention.op import attention
from metalrt.ops._attention.rope import Rope

__all__ = ["Rope", "attention"]
