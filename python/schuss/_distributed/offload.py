"""A step on one rank of many, with the state of that rank's shards on its host."""

import math
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from schuss._distributed.collectives import largest
from schuss._distributed.driver import ShardedDriver, ShardedStandIn
from schuss._distributed.rank_plan import RankPlan
from schuss._step import offload
from schuss._step.driver import Group

if TYPE_CHECKING:
    from schuss._step.optimizer import Optimizer


class StagedShard(ShardedStandIn, offload.Staged):
    """Only this rank's part goes down and up. The state is DTensors whose local tensors are on the host."""


class ShardedOffloadDriver(ShardedDriver, offload.OffloadDriver):
    """Under ZeRO-1, the ranks gather a bucket's weights among their GPUs while the hosts update the next."""

    def __init__(self, optimizer: "Optimizer", plan: RankPlan) -> None:
        super().__init__(optimizer, plan)
        remote = {placed.group for placed in plan.parameters.values() if offload.is_remote(placed.param)}
        offloaded = {number for number in remote if self.groups[number].get("offload")}
        if offloaded and remote != offloaded:
            raise ValueError(
                f"group {min(offloaded)} has 'offload' and group {min(remote - offloaded)} has not, but with "
                "DTensors, 'shard' or share_norm a rank updates on one device. Set it for all groups."
            )

    def _sharded_stand_in(self, param: torch.Tensor, group: Group) -> type[ShardedStandIn]:
        return StagedShard if offload.applies(param, group) else ShardedStandIn

    def _bucket_numbers(self, staged: dict[int, offload.Staged]) -> list[int]:
        return [self._buckets[number] for number in staged]

    @cached_property
    def _buckets(self) -> list[int]:
        """By the engine's id. An update can hold collectives, so all ranks need the same buckets, whatever
        the sizes of their shards and whichever gradients they have."""
        parameters = self.plan.parameters.values()
        shapes = (p.local_shard.shape if p.local_shard else p.param.shape for p in parameters)
        own = [
            0 if placed.courier else math.prod(shape) * placed.param.itemsize
            for placed, shape in zip(parameters, shapes, strict=True)
        ]
        sizes = largest(torch.tensor(own, dtype=torch.int64, device="cpu"), self.plan.spans)
        numbers = offload.bucket_numbers(sizes.tolist())
        # Matrices with owners share the last one, or most owners would be idle during each.
        return [len(numbers) if placed.courier else n for placed, n in zip(parameters, numbers, strict=True)]
