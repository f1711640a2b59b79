import pytest


@pytest.fixture(scope="session")
def torch():
    """Imported here, so that only a run with one of these tests pays for it."""
    import torch

    return torch


@pytest.fixture(params=["cpu", "cuda"])
def place(request, torch):
    """The name of a torch device."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a real GPU")
    return request.param
