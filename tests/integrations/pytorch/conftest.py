import copy

import pytest

from tests.integrations.pytorch import models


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


@pytest.fixture
def integration():
    from metalrt.integrations import transformers

    return transformers


@pytest.fixture
def inference(torch):
    # cuDNN would run the stock model's float32 convolution in TF32.
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def pair(integration, place):
    """Makes a stock model and its patched twin."""

    def make(kind=models.QWEN, **changes):
        stock = models.build(kind, place, **changes)
        return stock, integration.patch(copy.deepcopy(stock))

    return make


@pytest.fixture
def prompt(torch, place, rng):
    return lambda *shape: torch.from_numpy(rng.integers(1, 128, shape)).to(place)
