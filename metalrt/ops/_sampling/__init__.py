"""Drawing tokens from logits, and the random numbers for it."""

from metalrt.ops._sampling.sample import sample
from metalrt.ops._sampling.uniforms import uniforms

__all__ = ["sample", "uniforms"]
