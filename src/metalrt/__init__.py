"""A kernel runtime for LLM decode loops on Apple silicon."""
