"""PyTorch can move or free a living tensor's memory, as `half()` and `resize_()` do."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def check_storage(tensor: "torch.Tensor", subject: str = "") -> None:
    """Refuses a tensor that reaches past its storage, as after `untyped_storage().resize_(0)`."""
    span = tensor.numel()
    if not tensor.is_contiguous():
        span = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    needed = (tensor.storage_offset() + span) * tensor.element_size()
    size = tensor.untyped_storage().nbytes()
    if size < needed and tensor.numel():
        state = f"has {size} of the {needed} bytes that it needs" if size else "is empty"
        raise ValueError(f"{subject} must have memory, got a tensor whose storage {state}".lstrip())


class TensorWatch:
    """For a tensor whose address is kept beyond one call, by a graph or a Buffer."""

    def __init__(self, tensor: "torch.Tensor") -> None:
        check_storage(tensor, "the array")
        self._tensor = tensor
        self._storage = tensor.untyped_storage()  # held, so that nothing else gets its address
        self._address, self._size = tensor.data_ptr(), self._storage.nbytes()
        self._note_write = sys.modules["torch"].autograd.graph.increment_version

    def check(self, written: bool) -> None:
        """Comes before each use."""
        if self._tensor.data_ptr() != self._address or self._storage.nbytes() < self._size:
            raise ValueError(
                "a tensor's memory has moved since it was captured or wrapped, as after `to()` "
                "or `resize_()`; capture or wrap it again"
            )
        if written:
            self._note_write(self._tensor)  # or autograd would trust what it had saved


def watch_of(array: object, *, detached: bool = False) -> TensorWatch | None:
    """None for any other array. A `detached` watch follows the memory and not the tensor."""
    module = sys.modules.get("torch")
    if module is None or not isinstance(array, module.Tensor):
        return None
    return TensorWatch(array.detach() if detached else array)
