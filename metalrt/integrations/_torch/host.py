"""What the hosts of PyTorch's devices share: reading tensors, and making them."""

from collections.abc import Sequence

import torch

from metalrt._core.watch import check_storage
from metalrt._dtypes import NAMES
from metalrt._plan.plan import Target

DTYPES = {name: getattr(torch, name) for name in NAMES}

_NAMES = {dtype: name for name, dtype in DTYPES.items()}
PLAIN = (torch.Tensor, torch.nn.Parameter)
NO_GRADIENT = (
    "must not require grad while grad mode is on, since metalrt has no backward pass; "
    "call it under torch.no_grad() or torch.inference_mode(), or pass a detached tensor"
)
_grad_enabled = torch.is_grad_enabled
_increment_version = torch._C._increment_version


def _check_subclass(array: torch.Tensor) -> None:
    if not isinstance(array, torch.Tensor):
        raise TypeError(f"must be a tensor like the first argument, got {type(array).__name__}")
    if type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"must be a tensor whose memory holds its values, got {type(array).__name__}, "
            "which defines __torch_dispatch__"
        )


class TorchHost:
    """The tensors of one torch device, as the core uses them. A GPU's host also has `upload`.

    With a `device`, plans run through the bridge on raw addresses, and on a GPU on `stream()`.
    Otherwise they go to `launch`, and addresses only need to show alignment and overlap.
    """

    target: Target
    device: object = None
    reader: object = None  # a TensorReader, which spares most tensors a call of `describe`

    def __init__(self, place: torch.device) -> None:
        self.place = place

    def describe(self, array: torch.Tensor) -> tuple[int, Sequence[int], Sequence[int], str]:
        """The address of the first element, the shape, the strides in elements, and the dtype.

        An error is worded to follow the argument's name.
        """
        if type(array) not in PLAIN:
            _check_subclass(array)
        if array.device != self.place:
            raise ValueError(
                f"must be on the device of the first argument ({self.place}), got {array.device}"
            )
        if array.requires_grad and _grad_enabled():
            raise ValueError(NO_GRADIENT)
        if array.is_neg():
            raise ValueError("must not be a lazily negated view; pass its resolve_neg()")
        try:
            described = array.data_ptr(), array.shape, array.stride(), _NAMES[array.dtype]
        except KeyError:
            raise TypeError(f"must be one of {', '.join(NAMES)}, got {array.dtype}") from None
        except RuntimeError as error:
            raise TypeError(f"must be a dense tensor with memory of its own ({error})") from None
        check_storage(array)
        return described

    def empty(self, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        return torch.empty(shape, dtype=DTYPES[dtype], device=self.place)

    def wrote(self, arrays: list[object]) -> None:
        """Hears of the states and `out`, so that autograd notices if it had saved one."""
        try:
            _increment_version(arrays)
        except RuntimeError:  # on the CPU, some may be NumPy arrays or Buffers
            _increment_version([array for array in arrays if isinstance(array, torch.Tensor)])
