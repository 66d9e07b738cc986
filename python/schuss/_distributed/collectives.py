"""Small exchanges between ranks. Each gathers and then combines locally, so all ranks get the same bits."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def is_process_group(value: object) -> bool:
    return dist.is_available() and isinstance(value, dist.ProcessGroup)


class Axis:
    """A process group, as the engine uses one."""

    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        self.group = group
        self.size = dist.get_world_size(group)
        self.rank = dist.get_rank(group)
        self.ranks = tuple(dist.get_process_group_ranks(group or dist.group.WORLD))
        self._carries = dist.BackendConfig(dist.get_backend_config(group)).get_device_backend_map()

    def carrier(self, tensor: Tensor) -> Tensor:
        """The tensor on a device that the group can send from: NCCL has no way for one on the CPU."""
        return tensor if tensor.device.type in self._carries else tensor.to(next(iter(self._carries)))

    def gathered(self, own: Tensor) -> Tensor:
        """Every rank's vector, as one row each."""
        own = self.carrier(own)
        everyone = own.new_empty(self.size * len(own))
        dist.all_gather_into_tensor(everyone, own, self.group)
        return everyone.view(self.size, len(own))

    def exchange(self, own: Any) -> list[Any]:
        """Every rank's object."""
        everyone = [None] * self.size
        dist.all_gather_object(everyone, own, self.group)
        return everyone

    def all_gather(self, own: Tensor, everyone: Tensor) -> None:
        if own.device.type in self._carries:
            dist.all_gather_into_tensor(everyone, own, self.group)
        else:
            everyone.copy_(self.gathered(own).flatten())


def largest(own: Tensor, axes: Iterable[Axis]) -> Tensor:
    """The greatest of each element over all the axes. NaN wins."""
    for axis in axes:
        own = axis.gathered(own).amax(0)
    return own


class Replicas:
    """Stands in for a norm group among ranks that each hold the total norm already.

    They should agree. In case a replica's gradient has gone its own way, all act on the worst figures.
    """

    size = 1

    def __init__(self, axes: Sequence[Axis]) -> None:
        self._axes = axes

    def all_gather(self, own: Tensor, everyone: Tensor) -> None:
        everyone.copy_(largest(own, self._axes))


def on_any_rank(holds: Tensor | bool, group: "dist.ProcessGroup | None" = None) -> bool:
    return bool(largest(torch.as_tensor(holds).reshape(1).float(), [Axis(group)] if is_distributed() else []))


def first_problem(own: str | None, axes: Iterable[Axis]) -> str | None:
    """What the first rank with a problem says of it, on every rank."""
    for axis in axes:
        own = next(filter(None, axis.exchange(own)), None)
    return own


def _plain(loss: Tensor) -> Tensor:
    return loss.full_tensor() if hasattr(loss, "full_tensor") else loss


def mean_loss(loss: Tensor) -> Tensor:
    """The mean over all ranks. Each judging its own loss, they would skip different steps."""
    if not is_distributed() or loss.numel() != 1:
        return loss
    return Axis().gathered(_plain(loss).reshape(1).double()).mean()


def any_nonfinite(loss: Tensor | float, group: "dist.ProcessGroup | None" = None) -> bool:
    """Whether any rank's loss holds a NaN or an infinity. All of `group` call it, and get one answer."""
    values = _plain(loss.detach()) if isinstance(loss, Tensor) else torch.tensor(loss, dtype=torch.float64)
    return on_any_rank(values.isfinite().logical_not().any(), group)
