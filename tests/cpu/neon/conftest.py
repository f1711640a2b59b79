import functools

import pytest


@pytest.fixture(scope="package")
def _emulator():
    """Gives the running host, or a new one if a test has crashed the last."""
    from tests.cpu.neon.host import NeonHost

    start = functools.cache(NeonHost)

    def current():
        if not start().running:
            start.cache_clear()
        return start()

    yield current
    start().close()


@pytest.fixture
def put(_emulator):
    """Here arrays go to the emulated CPU, and not to each device."""
    return _emulator()
