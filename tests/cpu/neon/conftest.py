import functools

import pytest


@pytest.fixture(scope="package")
def _emulator():
    """Gives the running emulator, or a new one if a test has crashed the last."""
    from tests.cpu.neon.emulator import Emulator

    start = functools.cache(Emulator)

    def current():
        if not start().running:
            start.cache_clear()
        return start()

    yield current
    start().close()


@pytest.fixture
def put(_emulator):
    """Here arrays go to the CPU alone, and the emulator runs the ops' plans."""
    import metalrt
    from tests.support.arrays import Guarded

    guarded = Guarded(metalrt.device("cpu"))
    with _emulator().running_the_ops():
        yield guarded
    guarded.check()
