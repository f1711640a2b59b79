"""The packages of the `models` extra are imported on first use, inside `models_extra()`."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def models_extra() -> Iterator[None]:
    """Turns a missing package into one line that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        advice = "install metalrt's `models` extra: pip install 'metalrt[models]'"
        raise ModuleNotFoundError(f"{error.name} is missing; {advice}", name=error.name) from None
