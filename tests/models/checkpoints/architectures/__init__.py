"""One file for each architecture. Its `MODELS` gives names to `Tiny`s, which all get tested."""
