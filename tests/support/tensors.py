"""Copies between NumPy arrays and PyTorch tensors, bfloat16 included."""

import numpy as np

from metalrt import _dtypes


def to_tensor(array, place):
    import torch

    bits = torch.from_numpy(np.copy(array, order="K").view(f"i{array.itemsize}"))
    return bits.to(place).view(getattr(torch, array.dtype.name))


def to_array(tensor):
    import torch

    bits = tensor.detach().cpu().view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return bits.numpy().view(_dtypes.to_numpy(str(tensor.dtype).removeprefix("torch."))).copy()
