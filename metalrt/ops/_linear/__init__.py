"""Packed weights, and the products with them."""

from metalrt.ops._linear.mixture import experts, moe
from metalrt.ops._linear.products import embedding, linear, swiglu
from metalrt.ops._linear.routing import route
from metalrt.ops._linear.weight import Weight

__all__ = ["Weight", "embedding", "experts", "linear", "moe", "route", "swiglu"]
