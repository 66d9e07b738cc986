"""`reduce_grads="overlap"`: tells the reduction of each gradient, and of the end of each backward pass."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from schuss import _engine
from schuss._step import conflicts
from schuss._step.driver import Group
from schuss._step.gradient_hooks import ParameterIndex

if TYPE_CHECKING:
    from schuss._distributed.overlap import OverlappedReduction
    from schuss._distributed.reduction import Means
    from schuss._step.optimizer import Optimizer


def _overlaps(group: Group) -> bool:
    return group.get("reduce_grads") in ("overlap", "overlap_and_free")


class _BackwardEnd:
    """Calls a function when the outermost backward pass ends. A reentrant checkpoint runs one of its own."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        # Autograd owns these, and drops them uncalled if the pass raises.
        self._callbacks = weakref.WeakValueDictionary[int, Callable[[], None]]()

    @property
    def is_awaited(self) -> bool:
        return bool(self._callbacks)

    def request(self, *_gradients: object) -> None:
        task = torch._C._current_graph_task_id()
        if task >= 0 and task not in self._callbacks:
            callback = self._callbacks[task] = self._on_task_end
            torch.autograd.Variable._execution_engine.queue_callback(callback)

    @torch.compiler.disable
    def _on_task_end(self) -> None:
        if (checkpoint := torch._C._current_autograd_node()) is not None:
            checkpoint.register_hook(self.request)
            return
        with _engine.Uninterrupted():
            self._function()


class ReduceInBackward:
    """Which parameters take part is fixed from a step's first gradient on. The driver reduces the others."""

    def __init__(self) -> None:
        self._reduction: OverlappedReduction | None = None
        self._chosen_by: object = None
        self._is_fixed = False

    def wants(self, group: Group) -> bool:
        return _overlaps(group)

    def on_gradient(self, optimizer: "Optimizer", index: ParameterIndex, param: Tensor) -> None:
        if reduction := self._current(optimizer):
            if not self._end.is_awaited:
                reduction.after_backward()  # of a pass that has raised, if any
            self._end.request()
            reduction.on_gradient(param)

    def reset(self) -> None:
        """Loading state leaves the gradients as they are."""

    def join(self, optimizer: "Optimizer") -> None:
        """To be called before any other collective of a step."""
        if reduction := self._current(optimizer):
            reduction.join()

    def finish(self, optimizer: "Optimizer") -> None:
        """The same, and completes the `means`."""
        if reduction := self._current(optimizer):
            reduction.finish()

    def means(self) -> "Means":
        return self._reduction.means() if self._reduction else {}

    def release(self) -> None:
        """The step is done."""
        self._is_fixed = False
        if self._reduction:
            self._reduction.release()

    def _current(self, optimizer: "Optimizer") -> "OverlappedReduction | None":
        if not self._is_fixed:
            self._choose(optimizer)
            self._is_fixed = True
        return self._reduction

    def _choose(self, optimizer: "Optimizer") -> None:
        groups, rule = optimizer.param_groups, optimizer._rule
        plan = optimizer._process_groups.rank_plan(groups, rule) if any(map(_overlaps, groups)) else None
        if plan is None:
            self._reduction = self._chosen_by = None
        elif plan is not self._chosen_by:
            from schuss._distributed.overlap import reduction_for

            conflicts.check(groups)
            on_mean = partial(optimizer._offload_in_backward.on_mean, groups)
            self._reduction, self._chosen_by = reduction_for(plan, groups, rule, on_mean), plan
            if self._reduction:
                self._end = _BackwardEnd(self._reduction.after_backward)
