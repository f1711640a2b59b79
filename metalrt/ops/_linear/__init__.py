"""Packed weights, and the products with them."""

from metalrt.ops._linear.experts import moe
from metalrt.ops._linear.products import embedding, linear, swiglu
from metalrt.ops._linear.weight import Weight

__all__ = ["Weight", "embedding", "linear", "moe", "swiglu"]
