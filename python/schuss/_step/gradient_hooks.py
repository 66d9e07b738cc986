"""The one hook on each parameter, through which an optimizer does all its work during backward."""

import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from schuss import _engine
from schuss._distributed.dtensors import local_tensor
from schuss._step.driver import Group

if TYPE_CHECKING:
    from schuss._step.optimizer import Optimizer

ParameterIndex = tuple[int, int]  # a group's number, and a position in it

# Each parameter's `_Hook`.
_hooks = WeakIdKeyDictionary()


class GradientListener(Protocol):
    """One kind of work during backward. It lasts as long as the optimizer, and must not hold on to that."""

    def wants(self, group: Group) -> bool: ...

    def on_gradient(self, optimizer: "Optimizer", index: ParameterIndex, param: Tensor) -> None:
        """Autograd has added to `param.grad`. That can happen several times in a step, or in one pass."""

    def reset(self) -> None:
        """Forgets the step that has begun, because state was loaded."""


class GradientVersion:
    """Tells whether a gradient is still what a hook saw, without keeping it alive.

    It sees what torch's version counter sees. `fingerprints` is for the other writes.
    """

    def __init__(self, grad: Tensor) -> None:
        self._grad, self._marks = weakref.ref(grad), self._marks_of(grad)

    def matches(self, grad: Tensor | None) -> bool:
        return grad is not None and grad is self._grad() and self._marks == self._marks_of(grad)

    @staticmethod
    def _marks_of(grad: Tensor) -> tuple[int, int, int]:
        values = local_tensor(grad)
        return grad._version, values._version, values.data_ptr()


class _Hook:
    """A parameter's one hook, for good. It serves the optimizer that claimed the parameter last, and holds it
    weakly, so that a dropped optimizer neither stays alive nor takes its successor's gradients."""

    def __init__(self, optimizer: "Optimizer", index: ParameterIndex) -> None:
        self.optimizer, self.index = weakref.ref(optimizer), index

    @torch.compiler.disable
    def on_gradient(self, param: Tensor) -> None:
        optimizer = self.optimizer()
        if optimizer is None or param.grad is None or optimizer._hooks.accumulating:
            return
        if not optimizer._hooks.has_begun:
            optimizer._admit_unfrozen()
        groups, (number, position) = optimizer.param_groups, self.index
        # If the groups have been edited since, the parameter is left to `step`.
        listed = groups[number]["params"] if number < len(groups) else ()
        if position < len(listed) and listed[position] is param:
            with _engine.Uninterrupted():
                optimizer._hooks.notify(optimizer, self.index, param)


class GradientHooks:
    """Passes each gradient, as autograd finishes it, to the listeners that want its group."""

    def __init__(self, listeners: Sequence[GradientListener]) -> None:
        self.accumulating = False
        self.has_begun = False  # whether a listener has had a gradient since the last step
        self._listeners = listeners
        self._lock = threading.RLock()  # Autograd calls hooks from one thread for each device.
        self._claimed: object = None  # what the groups looked like at the last `claim`

    def notify(self, optimizer: "Optimizer", index: ParameterIndex, param: Tensor) -> None:
        with self._lock:
            for listener in self._listeners:
                if param.grad is not None and listener.wants(optimizer.param_groups[index[0]]):
                    listener.on_gradient(optimizer, index, param)
                    self.has_begun = True

    def claim(self, optimizer: "Optimizer") -> None:
        """Hooks the parameters. A frozen one cannot be hooked, and is looked at again after each step."""
        groups = optimizer.param_groups
        wanted = self._wanted(groups)
        signature = _engine.signature(groups), wanted
        for number, group in enumerate(groups if signature != self._claimed else ()):
            for position, param in enumerate(group["params"]):
                if (hook := _hooks.get(param)) is not None:
                    if (earlier := hook.optimizer()) is not None:
                        earlier._hooks._claimed = None
                    hook.optimizer, hook.index = weakref.ref(optimizer), (number, position)
                elif wanted[number] and param.requires_grad:
                    hook = _hooks[param] = _Hook(optimizer, (number, position))
                    param.register_post_accumulate_grad_hook(hook.on_gradient)
        self._claimed = signature

    def after_step(self, optimizer: "Optimizer") -> None:
        self.has_begun = False
        if any(self._wanted(optimizer.param_groups)):
            self.claim(optimizer)

    def reset(self) -> None:
        self.has_begun = False
        for listener in self._listeners:
            listener.reset()

    def _wanted(self, groups: Sequence[Group]) -> list[bool]:
        return [any(listener.wants(group) for listener in self._listeners) for group in groups]
