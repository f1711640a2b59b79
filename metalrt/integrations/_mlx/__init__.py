"""Runs the ops on MLX's arrays."""
