"""Adjusting logits, drawing tokens from them and scoring tokens, and the random numbers for it."""

from metalrt.ops._sampling.adjust_logits import adjust_logits
from metalrt.ops._sampling.logprobs import logprobs
from metalrt.ops._sampling.sample import sample
from metalrt.ops._sampling.uniforms import uniforms

__all__ = ["adjust_logits", "logprobs", "sample", "uniforms"]
