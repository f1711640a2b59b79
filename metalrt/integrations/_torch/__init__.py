"""Runs the ops on PyTorch's tensors."""
