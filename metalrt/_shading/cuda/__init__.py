"""Builds Metal source for NVIDIA GPUs."""
