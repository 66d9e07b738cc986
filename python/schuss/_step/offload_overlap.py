"""`offload="overlap"`: starts each gradient on its way to the host from its hook."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from schuss import _engine
from schuss._distributed.dtensors import local_tensor
from schuss._step import conflicts, final_gradients, fingerprints, offload
from schuss._step.driver import Group
from schuss._step.gradient_hooks import GradientVersion, ParameterIndex

if TYPE_CHECKING:
    from schuss._distributed.rank_plan import PlacedParameter
    from schuss._step.optimizer import Optimizer


def _overlaps(group: Group) -> bool:
    return group.get("offload") == "overlap"


class EarlyCopy(NamedTuple):
    version: GradientVersion
    fingerprint: fingerprints.Fingerprint
    values: Tensor  # on the host


class OffloadInBackward:
    """It holds no gradient on the GPU. One that is freed while it is being copied is never asked for."""

    def __init__(self) -> None:
        self._copies: dict[int, EarlyCopy] = {}  # by the parameter's id()

    def wants(self, group: Group) -> bool:
        return _overlaps(group) and not group.get("reduce_grads")

    def on_gradient(self, optimizer: "Optimizer", index: ParameterIndex, param: Tensor) -> None:
        if not optimizer._hooks.has_begun:
            conflicts.check(optimizer.param_groups)
            other_way = "set reduce_grads='overlap' in the place of DDP, or set 'offload' to True"
            final_gradients.check(optimizer.param_groups, self.wants, "offload='overlap'", other_way)
        grad = param.grad
        # A DTensor that is placed otherwise than its parameter may be a summand.
        if grad is not None and getattr(grad, "placements", None) == getattr(param, "placements", None):
            self._fetch(param, grad)

    def on_mean(self, groups: Sequence[Group], placed: "PlacedParameter", mean: Tensor) -> None:
        """With `reduce_grads`, the step takes this rank's part of the mean for the gradient."""
        if _overlaps(groups[placed.group]):
            self._fetch(placed.param, mean)

    def _fetch(self, param: Tensor, grad: Tensor) -> None:
        """What is passed over here is left to the step."""
        values = local_tensor(grad).detach()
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
