"""The linear family."""

__all__: list[str] = []
