"""The sampling family."""

__all__: list[str] = []
