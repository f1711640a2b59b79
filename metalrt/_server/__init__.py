"""The HTTP server behind `metalrt serve`. Only `app` and `run` need the `serve` extra."""
