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
    from metalrt.integrations._mlx import host as _mlx_host
    from metalrt.integrations._mlx import kernels as _mlx_kernels

    monkeypatch.setattr(_mlx_host, "uses_metal", lambda: True)
    _mlx_kernels.custom_kernel.cache_clear()
    yield
    _mlx_kernels.custom_kernel.cache_clear()


@pytest.fixture
def simulated(mx, as_if_on_metal, monkeypatch):
    """MLX's custom kernels run in the simulator. This is the list of their launches."""
    from tests.integrations.mlx.custom_kernels import SimulatedKernels

    kernels = SimulatedKernels(mx.fast.metal_kernel)
    monkeypatch.setattr(mx.fast, "metal_kernel", kernels)
    return kernels.launches


@pytest.fixture(params=["native", pytest.param("simulated", marks=pytest.mark.linux)])
def route(request):
    """What MLX has here, our CPU device on Linux and Metal on a Mac; then the simulator."""
    if request.param == "simulated":
        request.getfixturevalue("simulated")
