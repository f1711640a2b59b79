"""Elementwise arithmetic and activations."""
