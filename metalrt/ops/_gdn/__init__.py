"""Gated DeltaNet: the gates, the causal convolution, the delta rule, and the fused layer."""
