"""`offload="overlap"`: starts each gradient on its way to the host from its hook."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from schuss import _engine
from schuss._step import final_gradients, fingerprints, offload
from schuss._step.driver import Group
from schuss._step.gradient_hooks import GradientVersion, ParameterIndex

if TYPE_CHECKING:
    from schuss._step.optimizer import Optimizer

_CONFLICTS = {
    "main_grad": "hooks do not see it being written",
    "in_backward": "that copies each gradient from its hook already",
    "reduce_grads": "the ranks average each gradient after its hook",
}


def _overlaps(group: Group) -> bool:
    return group.get("offload") == "overlap"


def check(groups: Sequence[Group]) -> None:
    for group in filter(_overlaps, groups):
        for key, reason in _CONFLICTS.items():
            if group.get(key):
                raise ValueError(
                    f"offload='overlap' cannot go with '{key}': {reason}. Set 'offload' to True."
                )


class EarlyCopy(NamedTuple):
    version: GradientVersion
    fingerprint: fingerprints.Fingerprint
    values: Tensor  # on the host


class OffloadInBackward:
    """It holds no gradient on the GPU. One that is freed while it is being copied is never asked for."""

    def __init__(self) -> None:
        self._copies: dict[int, EarlyCopy] = {}  # by the parameter's id()

    def wants(self, group: Group) -> bool:
        return _overlaps(group)

    def on_gradient(self, optimizer: "Optimizer", index: ParameterIndex, param: Tensor) -> None:
        if not optimizer._hooks.has_begun:
            check(optimizer.param_groups)
            final_gradients.check(optimizer.param_groups, _overlaps, "offload='overlap'", "set it to True")
        grad = param.grad
        # A DTensor that is placed otherwise than its parameter may be a summand. The step sees to the rest.
        if grad is None or getattr(grad, "placements", None) != getattr(param, "placements", None):
            return
        values = getattr(grad, "_local_tensor", grad).detach()
        if offload.is_remote(param) and fingerprints.can_take(values) and _engine.is_plain(values):
            copy = offload.host_tensor(values.shape, values.dtype, param)
            self._copies[id(param)] = EarlyCopy(GradientVersion(grad), fingerprints.take(values), copy)
            offload.Link(param.device).fetch([(copy, values)])

    def take(self, param: Tensor, grad: Tensor | None) -> EarlyCopy | None:
        """None if the gradient is known to have changed since its hook. The fingerprint tells the rest."""
        copy = self._copies.pop(id(param), None)
        return copy if copy is not None and copy.version.matches(grad) else None

    def reset(self) -> None:
        self._copies.clear()
