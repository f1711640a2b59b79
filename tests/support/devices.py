"""The devices that the suite runs on: the CPU once per instruction set, Metal and CUDA."""

import functools
import os
import platform
from unittest import mock

import pytest

import metalrt


@functools.cache
def _cpu(isa):
    with mock.patch.dict(os.environ, METALRT_ISA=isa):
        return metalrt.Device("cpu")


def open_device(label):
    """Only the lack of a real GPU skips a test: a missing stand-in Metal is a failure."""
    if label.startswith("cpu-"):
        return _cpu(label.removeprefix("cpu-"))
    try:
        return metalrt.device(label)
    except metalrt.NoDeviceError as error:
        if label == "cuda" or (label == "metal" and platform.system() == "Darwin"):
            pytest.skip(f"needs a real GPU: {error}")
        raise
