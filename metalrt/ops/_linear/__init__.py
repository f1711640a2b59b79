"""Packed weights, and the products with them."""
