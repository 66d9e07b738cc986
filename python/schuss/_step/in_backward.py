"""Updates each parameter from its gradient hook, as one part of a step."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

from torch import Tensor

from schuss import _engine
from schuss._distributed.dtensors import is_dtensor
from schuss._step import conflicts, final_gradients
from schuss._step import groups as _groups
from schuss._step.driver import Group, StepDriver
from schuss._step.gradient_hooks import ParameterIndex
from schuss._step.streams import OneStream

if TYPE_CHECKING:
    from schuss._step.optimizer import Optimizer

_FIRST_PART, _NEXT_PART = 1, 2


def wanted(groups: Sequence[Group]) -> bool:
    return any(group.get("in_backward") for group in groups)


def check(optimizer: "Optimizer") -> None:
    """Has the engine refuse, in a step without parameters, whatever needs all gradients at once."""
    groups = optimizer.param_groups
    if not wanted(groups):
        return
    # Schedule-Free starts in eval mode.
    trial, training = _engine.Engine(optimizer._rule), [{**group, "train_mode": True} for group in groups]
    try:
        trial.begin(training, {}, StepDriver(optimizer), 1, part=_FIRST_PART, only=[])
    finally:
        trial.release()


class InBackward:
    """A step's first gradient moves the schedules, and `step` ends it.

    A part may hold collectives. FSDP2 calls the hooks of all ranks in one order, as it needs for its own."""

    def __init__(self) -> None:
        self.updated: set[ParameterIndex] = set()
        self._stream = OneStream()

    def wants(self, group: Group) -> bool:
        return bool(group.get("in_backward"))

    def on_gradient(self, optimizer: "Optimizer", index: ParameterIndex, param: Tensor) -> None:
        with self._stream.on(param.device):
            self._update(optimizer, [index])

    def reset(self) -> None:
        self.updated.clear()

    def _update(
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
            conflicts.check(groups)
            final_gradients.check(groups, self.wants, "'in_backward'", "leave the option out")
            optimizer._run(loss=loss, part=_FIRST_PART, only=indices)
            self._driver: StepDriver = optimizer._driver()
        self.updated.update(indices)
        for number, position in indices:
            if groups[number].get("in_backward"):
                groups[number]["params"][position].grad = None

    def finish(self, optimizer: "Optimizer", loss: Tensor | None) -> None:
        """Updates what no hook has: other groups, and parameters that only earlier micro-batches used.

        Another rank may have a gradient for a DTensor, and will wait for this one's sums."""
        left = [
            (number, position)
            for number, group in enumerate(optimizer.param_groups)
            for position, param in enumerate(group["params"])
            if (number, position) not in self.updated
            and (param.grad is not None or (param.requires_grad and is_dtensor(param)))
        ]
        try:
            if left or loss is not None or not self.updated:
                stream = self._stream.stream
                with self._stream.on(stream.device) if stream else nullcontext():
                    self._update(optimizer, left, loss)
        finally:
            self.updated.clear()
