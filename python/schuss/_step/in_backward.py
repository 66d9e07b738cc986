"""Updates each parameter from its gradient hook, as one part of a step."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, distributed
from torch.utils.weak import WeakIdKeyDictionary

from schuss import _engine
from schuss._step import groups as _groups
from schuss._step.driver import Group, StepDriver

if TYPE_CHECKING:
    from schuss._step.optimizer import Optimizer

ParameterIndex = tuple[int, int]  # a group's number, and a position in it

_FIRST_PART, _NEXT_PART = 1, 2

# Each parameter's `_Hook`.
_hooks = WeakIdKeyDictionary()


def wanted(groups: Sequence[Group]) -> bool:
    return any(group.get("in_backward") for group in groups)


def check(optimizer: "Optimizer") -> None:
    """Refuses whatever needs a gradient after its hook has freed it."""
    groups = optimizer.param_groups
    if not wanted(groups):
        return
    _check_alone()
    for key in ("main_grad", "shard", "capturable"):
        if any(group.get(key) for group in groups):
            raise ValueError(f"'in_backward' cannot go with '{key}', which needs whole steps. Leave one out.")
    # The engine judges the rest, on a step without parameters. Schedule-Free starts in eval mode.
    trial, training = _engine.Engine(optimizer._rule), [{**group, "train_mode": True} for group in groups]
    try:
        trial.begin(training, {}, StepDriver(optimizer), 1, part=_FIRST_PART, only=[])
    finally:
        trial.release()


def _check_alone() -> None:
    if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        raise ValueError(
            "'in_backward' would use each gradient before DDP or FSDP has averaged it, and the ranks "
            "would drift apart. Leave it out in a run with several processes."
        )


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
        if not optimizer._hooks.updated:
            optimizer._admit_unfrozen()
        groups, (number, position) = optimizer.param_groups, self.index
        # If the groups have been edited since, the parameter is left to `step`.
        listed = groups[number]["params"] if number < len(groups) else ()
        if position < len(listed) and listed[position] is param and groups[number].get("in_backward"):
            with _engine.Uninterrupted():
                optimizer._hooks.update(optimizer, [self.index])


class GradientHooks:
    """An optimizer's work during backward. A step's first hook moves the schedules, and `step` ends it."""

    def __init__(self) -> None:
        self.accumulating = False
        self.updated: set[ParameterIndex] = set()
        self._claimed: object = None  # what the groups looked like at the last `claim`

    def claim(self, optimizer: "Optimizer") -> None:
        """Hooks the parameters. A frozen one cannot be hooked, and is looked at again after each step."""
        groups = optimizer.param_groups
        signature = _engine.signature(groups), [group.get("in_backward") for group in groups]
        for number, group in enumerate(groups if signature != self._claimed else ()):
            for position, param in enumerate(group["params"]):
                if (hook := _hooks.get(param)) is not None:
                    if (earlier := hook.optimizer()) is not None:
                        earlier._hooks._claimed = None
                    hook.optimizer, hook.index = weakref.ref(optimizer), (number, position)
                elif group.get("in_backward") and param.requires_grad:
                    hook = _hooks[param] = _Hook(optimizer, (number, position))
                    param.register_post_accumulate_grad_hook(hook.on_gradient)
        self._claimed = signature

    def update(
        self, optimizer: "Optimizer", indices: list[ParameterIndex], loss: Tensor | None = None
    ) -> None:
        groups = optimizer.param_groups
        for number, position in self.updated.intersection(indices):
            index = sum(len(group["params"]) for group in groups[:number]) + position
            name = _groups.parameter_name(groups[number], position, index)
            raise RuntimeError(
                f"{name} has a second gradient in one step, but 'in_backward' has applied the first. Call "
                "step() after each backward pass, and run those that only accumulate under "
                "`with optimizer.accumulating():`. If checkpointed blocks share the parameter, pass "
                "use_reentrant=False."
            )
        if self.updated:
            self._driver.step(optimizer._engine, loss=loss, part=_NEXT_PART, only=indices)
            optimizer._warn_of_skips()
        else:
            _check_alone()
            optimizer._run(loss=loss, part=_FIRST_PART, only=indices)
            self._driver: StepDriver = optimizer._driver()
        self.updated.update(indices)
        for number, position in indices:
            if groups[number].get("in_backward"):
                groups[number]["params"][position].grad = None

    def finish(self, optimizer: "Optimizer", loss: Tensor | None) -> None:
        """Updates what no hook has: other groups, and parameters that only earlier micro-batches used."""
        left = [
            (number, position)
            for number, group in enumerate(optimizer.param_groups)
            for position, param in enumerate(group["params"])
            if param.grad is not None and (number, position) not in self.updated
        ]
        try:
            if left or loss is not None or not self.updated:
                self.update(optimizer, left, loss)
        finally:
            self.updated.clear()
        self.claim(optimizer)
