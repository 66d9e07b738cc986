"""Warns, once each, of training loops that run but are probably not what their author meant."""

import warnings
from collections.abc import Callable, Sequence
from numbers import Real

from torch import Tensor

from schuss._step.driver import Group

# A loop that refreshes the Hessian at all does so about every tenth step.
_STEPS_WITHOUT_HESSIAN = 100


class UsageWarnings:
    def __init__(self) -> None:
        self._steps_to_hessian_warning = _STEPS_WITHOUT_HESSIAN  # 0 means never to warn
        self._warned_of_scheduler = False

    def note_hessian(self) -> None:
        self._steps_to_hessian_warning = 0

    def after_step(self, groups: Sequence[Group], has_hessian: Callable[[], bool]) -> None:
        if not self._warned_of_scheduler and _has_two_schedules(groups[0]):
            self._warned_of_scheduler = True
            message = (
                "schuss: a torch scheduler changes 'lr', and 'schedule' multiplies it. Drop one if unmeant."
            )
            warnings.warn(message, stacklevel=2)
        if self._steps_to_hessian_warning == 1 and has_hessian():
            message = (
                f"schuss: SophiaG has taken {_STEPS_WITHOUT_HESSIAN} steps without a call of "
                "update_hessian(). With no Hessian it is only sign descent. Refresh it every tenth step."
            )
            warnings.warn(message, stacklevel=2)
        self._steps_to_hessian_warning = max(0, self._steps_to_hessian_warning - 1)


def _has_two_schedules(group: Group) -> bool:
    if not group.get("schedule") or isinstance(group["lr"], Tensor):
        return False
    return isinstance(group.get("initial_lr"), Real) and bool(group["initial_lr"] != group["lr"])
