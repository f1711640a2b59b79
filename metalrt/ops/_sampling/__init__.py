"""Adjusting logits, drawing tokens from them and scoring tokens, and the random numbers for it."""
