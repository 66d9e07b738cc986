"""Small exchanges between ranks. Each gathers and then combines locally, so all ranks get the same bits."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Result = TypeVar("Result")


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
        """The tensor on a device that the group can send from. NCCL takes a CPU's to the current GPU."""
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

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        """One rank's tensor. The others pass one of its shape and dtype, which may be on 'meta'."""
        if self.rank != source:
            tensor = self.carrier(torch.empty(0, dtype=tensor.dtype, device="cpu")).new_empty(tensor.shape)
        tensor = self.carrier(tensor).contiguous()
        if tensor.numel():
            dist.broadcast(tensor.view(-1).view(torch.uint8), group=self.group, group_src=source)
        return tensor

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
    own = torch.as_tensor(holds, device="cpu").reshape(1).float()
    return bool(largest(own, [Axis(group)] if is_distributed() else []))


def first_problem(own: str | None, axes: Iterable[Axis]) -> str | None:
    """What the first rank with a problem says of it, on every rank."""
    for axis in axes:
        own = next(filter(None, axis.exchange(own)), None)
    return own


def on_all_or_none(check: Callable[[], Result], axes: Iterable[Axis]) -> Result:
    """A ValueError on one rank is raised on all, or the others would go on and wait for that one."""
    problem = None
    try:
        result = check()
    except ValueError as error:
        problem = str(error)
    if problem := first_problem(problem, axes):
        raise ValueError(problem)
    return result


def all_ranks_arrive(seconds: float) -> bool:
    """Whether rank 0 may start a collective, because all other ranks call this too. They get True at once.

    It goes through the store: a collective that ranks never join would hang, or pair with another."""
    store, key = dist.distributed_c10d._get_default_store(), "schuss/arrived"
    if dist.get_rank() != 0:
        store.add(key, 1)
        return True
    others, deadline = dist.get_world_size() - 1, time.monotonic() + seconds
    while store.add(key, 0) < others:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    store.add(key, -others)
    return True


def _whole(loss: Tensor) -> Tensor:
    return loss.full_tensor() if hasattr(loss, "full_tensor") else loss


def mean_loss(loss: Tensor) -> Tensor:
    """The mean over all ranks. Each judging its own loss, they would skip different steps."""
    if not is_distributed() or loss.numel() != 1:
        return loss
    return Axis().gathered(_whole(loss).reshape(1).double()).mean()


def any_nonfinite(loss: Tensor | float, group: "dist.ProcessGroup | None" = None) -> bool:
    """Whether any rank's loss holds a NaN or an infinity. All of `group` call it, and get one answer."""
    values = (
        _whole(loss.detach())
        if isinstance(loss, Tensor)
        else torch.tensor(loss, dtype=torch.float64, device="cpu")
    )
    return on_any_rank(values.isfinite().logical_not().any(), group)
