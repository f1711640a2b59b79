"""Softmax attention over a KV cache, with RoPE."""
