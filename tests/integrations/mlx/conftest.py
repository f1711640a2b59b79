import pytest


@pytest.fixture(scope="session")
def mx():
    import mlx.core

    return mlx.core


@pytest.fixture(scope="session")
def mlx_ops():
    from metalrt.integrations import mlx

    return mlx


@pytest.fixture
def as_if_on_metal(monkeypatch):
    """Sends calls down the adapter's Metal route, whose kernels cannot be evaluated here."""
    from metalrt.integrations._mlx import kernels, ops

    monkeypatch.setattr(ops, "uses_metal", lambda: True)
    kernels.custom_kernel.cache_clear()
    yield
    kernels.custom_kernel.cache_clear()


@pytest.fixture
def simulated(mx, as_if_on_metal, monkeypatch):
    """MLX's custom kernels run in the simulator. This is the list of their launches."""
    from tests.integrations.mlx.custom_kernels import SimulatedKernels

    kernels = SimulatedKernels(mx.fast.metal_kernel)
    monkeypatch.setattr(mx.fast, "metal_kernel", kernels)
    return kernels.launches


@pytest.fixture
def recorded(mx, as_if_on_metal, monkeypatch):
    """No kernel runs, so shapes may be large. This lists each launch's wiring and options."""
    from metalrt.integrations._mlx import kernels

    launches = []

    def custom_kernel(wiring, _):
        def launch(**options):
            launches.append((wiring, options))
            return list(map(mx.zeros, options["output_shapes"], options["output_dtypes"]))

        return launch

    with monkeypatch.context() as patches:
        patches.setattr(kernels, "custom_kernel", custom_kernel)
        yield launches


@pytest.fixture(params=["native", pytest.param("simulated", marks=pytest.mark.linux)])
def route(request):
    """What MLX has here, our CPU device on Linux and Metal on a Mac; then the simulator."""
    if request.param == "simulated":
        request.getfixturevalue("simulated")
