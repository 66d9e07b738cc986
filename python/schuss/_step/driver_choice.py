"""Which driver runs an optimizer's steps."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from schuss._step import offload
from schuss._step.driver import StepDriver

if TYPE_CHECKING:
    from schuss._distributed.rank_plan import RankPlan
    from schuss._step.optimizer import Optimizer


def current(optimizer: Optimizer) -> StepDriver:
    """The same one until the sharding or `offload` changes."""
    plan = optimizer._process_groups.rank_plan(optimizer.param_groups, optimizer._rule)
    offloads = offload.wanted(optimizer.param_groups)
    # A wrapper may have copied the optimizer's attributes, and needs a driver of its own.
    chosen_by = (weakref.ref(optimizer), plan, offloads)
    if optimizer._last_driver is None or optimizer._last_driver[0] != chosen_by:
        optimizer._last_driver = chosen_by, _new_driver(optimizer, plan, offloads)
    return optimizer._last_driver[1]


def _new_driver(optimizer: Optimizer, plan: RankPlan | None, offloads: bool) -> StepDriver:
    """The sharded ones are imported late, since they import DTensor, which is slow."""
    if plan is None:
        return offload.OffloadDriver(optimizer) if offloads else StepDriver(optimizer)
    if plan.flat_shards:
        from schuss._distributed.fsdp1_driver import Fsdp1Driver

        return Fsdp1Driver(optimizer, plan)
    from schuss._distributed.driver import ShardedDriver
    from schuss._distributed.offload import ShardedOffloadDriver

    return (ShardedOffloadDriver if offloads else ShardedDriver)(optimizer, plan)
