"""Moves a transformers model's Gated DeltaNet layers and DeepSeek-V4 indexers onto metalrt."""

import functools
import inspect
from collections.abc import Callable, Container
from typing import TypeVar

import torch

from metalrt.integrations._patches import deepseek, qwen, sequences

__all__ = ["patch", "unpatch"]

_Model = TypeVar("_Model", bound=torch.nn.Module)

_FORWARDS: dict[str, Callable[..., torch.Tensor]] = {
    "Qwen3_5GatedDeltaNet": qwen.forward,
    "Qwen3_5MoeGatedDeltaNet": qwen.forward,
    "Qwen3NextGatedDeltaNet": qwen.forward,
    "DeepseekV4Indexer": deepseek.forward,
}
_STACKS = ("Qwen3_5TextModel", "Qwen3_5MoeTextModel", "Qwen3NextModel")  # of decoder layers


class _Forward:
    """One module's replaced `forward`. Unlike a closure, it follows a copy of the model."""

    def __init__(self, module: torch.nn.Module, replaced: Callable[..., object] | None) -> None:
        self.module = module
        self.replaced = replaced  # what the instance itself held, if anything

    def __call__(self, *args: object, **kwargs: object) -> torch.Tensor:
        return _FORWARDS[type(self.module).__name__](self.module, *args, **kwargs)


def _modules(caller: str, model: torch.nn.Module, classes: Container[str]) -> list[torch.nn.Module]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{caller}: model must be a torch.nn.Module, got {type(model).__name__}")
    return [
        module
        for module in model.modules()
        if type(module).__name__ in classes
        and type(module).__module__.startswith("transformers.models.")
    ]


def _attribute(module: torch.nn.Module) -> str:
    """accelerate's hooks, which a `device_map` adds, take `forward` and call `_old_forward`."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def patch(model: _Model) -> _Model:
    """Puts this model's supported layers on metalrt's ops, for inference, and returns the model.

    Those are the Gated DeltaNet layers of Qwen3.5, Qwen3.5-MoE and Qwen3-Next, and the indexers of
    DeepSeek-V4. Weights, caches and other models stay as they are. Patching twice changes nothing.
    Raises ValueError, with nothing patched, if the model has no such layer or one that the ops
    cannot compute.
    """
    modules = _modules("patch", model, _FORWARDS)
    if not modules:
        raise ValueError(
            "patch: model must have Qwen3.5 or Qwen3-Next Gated DeltaNet layers, or DeepSeek-V4 "
            f"indexers, got a {type(model).__name__} with neither"
        )
    for module in modules:
        if _FORWARDS[type(module).__name__] is qwen.forward:
            qwen.check(module)
    for module in modules:
        current = vars(module).get(_attribute(module))
        if not isinstance(current, _Forward):
            setattr(module, _attribute(module), _Forward(module, current))
    for stack in _modules("patch", model, _STACKS):
        if "_metalrt_hook" not in vars(stack):
            _, *names = inspect.signature(type(stack).forward).parameters
            hook = functools.partial(sequences.prepare, tuple(names))
            stack._metalrt_hook = stack.register_forward_pre_hook(hook, with_kwargs=True)
    return model


def unpatch(model: _Model) -> _Model:
    """Undoes `patch`, if it was applied, and returns the model."""
    for stack in _modules("unpatch", model, _STACKS):
        if hook := vars(stack).pop("_metalrt_hook", None):
            hook.remove()
    for module in _modules("unpatch", model, _FORWARDS):
        name = _attribute(module)
        current = vars(module).get(name)
        if not isinstance(current, _Forward):
            continue
        if current.replaced is None and name == "forward":
            del module.forward
        else:
            setattr(module, name, current.replaced or type(module).forward.__get__(module))
    return model
