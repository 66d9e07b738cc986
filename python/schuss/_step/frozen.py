"""The parameters of a model that wait outside the groups until they are unfrozen."""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from schuss._distributed.dtensors import is_dtensor
from schuss._model import Inventory


class FrozenParameters:
    """By name. `on_gradient` is called when one of them gets a gradient.

    Plain tensors are held weakly: accelerate replaces parameters with their shards after the optimizer is
    built, and the whole ones must be freed. A DTensor is not, since `Module.to` fails on one that is.
    """

    def __init__(self, modules: list[nn.Module], on_gradient: Callable[[], object]) -> None:
        self._modules = [weakref.ref(module) for module in modules]
        self._on_gradient = weakref.WeakMethod(on_gradient)
        self._tensors: dict[str, Callable[[], Tensor | None]] = {}
        self._handles: dict[str, RemovableHandle] = {}
        weakref.finalize(self, _remove_hooks, self._handles)

    def add(self, name: str, param: Tensor) -> None:
        if not param.is_floating_point() or param.is_inference() or not param.is_leaf:
            return
        self._tensors[name] = (lambda: param) if is_dtensor(param) else weakref.ref(param)
        # torch only hooks a tensor that requires a gradient, and keeps the hook when it is frozen.
        was_trainable = param.requires_grad
        param.requires_grad_(True)
        hook = functools.partial(_call, self._on_gradient)
        self._handles[name] = param.register_post_accumulate_grad_hook(hook)
        param.requires_grad_(was_trainable)

    def discard(self, name: str) -> None:
        if self._tensors.pop(name, None):
            self._handles.pop(name).remove()

    def are_all_frozen(self) -> bool:
        """Quick, since it runs at every step. False too if one has been replaced."""
        return all((param := get()) is not None and not param.requires_grad for get in self._tensors.values())

    def items(self) -> list[tuple[str, Tensor]]:
        found = [(name, param) for name, get in self._tensors.items() if (param := get()) is not None]
        if len(found) == len(self._tensors):
            return found
        current = dict(self.in_model())
        for name in self._tensors.keys() - dict(found).keys():
            self.discard(name)
            if name in current:
                self.add(name, current[name])
        return self.items()

    def in_model(self) -> Iterator[tuple[str, Tensor]]:
        """All that the model has now, frozen or not."""
        modules: list[Any] = [module() for module in self._modules]
        inventory = Inventory([] if None in modules else modules)
        return zip((described.name for described in inventory.described), inventory.tensors, strict=True)


@torch.compiler.disable
def _call(method: "weakref.WeakMethod[Callable[[], object]]", _param: Tensor) -> None:
    if alive := method():
        alive()


def _remove_hooks(handles: dict[str, RemovableHandle]) -> None:
    for handle in handles.values():
        handle.remove()
