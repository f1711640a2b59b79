"""The packages of the `models` extra are imported on first use, inside `models_extra()`."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def models_extra(name: str = "models") -> Iterator[None]:
    """Turns a missing package into one line that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f"install metalrt's `{name}` extra: pip install 'metalrt[{name}]'"
        raise ModuleNotFoundError(f"{error.name} is missing; {advice}", name=error.name) from None
