"""An optimizer's process groups, which have no place in `param_groups`, since those are saved."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from schuss import _engine
from schuss._distributed.collectives import is_distributed, is_process_group
from schuss._distributed.dtensors import is_dtensor
from schuss._distributed.owners import Ownership, averaged_by, owned_state
from schuss._step import fsdp1_checks
from schuss._step.driver import Group
from schuss._step.groups import is_flattened

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from schuss._distributed.rank_plan import RankPlan

# The options that a RankPlan depends on. GaLore is a matrix rule only with a rank.
_PLANNED = ("shard", "reduce_grads", "offload", "rule", "rank")


@dataclass
class ProcessGroups:
    """Pickled optimizers hold these fields by name, as they do those of `Ownership` and `Matrix`."""

    shard: dict[int | None, ProcessGroup] = field(default_factory=dict)  # by group, and the default
    norm: ProcessGroup | None = None
    tensor_parallel: ProcessGroup | None = None
    expert_parallel: ProcessGroup | None = None
    # The group of each parameter's DDP wrapper. None is the default group.
    replicas: dict[Tensor, ProcessGroup | None] = field(default_factory=dict)
    deeds: dict[Tensor, Ownership] = field(default_factory=dict)  # each matrix's owner, which outlasts a plan
    first_groups: int = 0  # how many the constructor was given
    _signature: list[Any] = field(default_factory=list)
    _layout: RankPlan | None = None

    def take(self, options: Group, number: int | None) -> None:
        """Leaves `shard=True` in the place of a process group."""
        self.shard.pop(number, None)
        if is_process_group(options.get("shard")):
            self.shard[number], options["shard"] = options["shard"], True

    def follow(self, wrapper: torch.nn.parallel.DistributedDataParallel) -> None:
        group = wrapper.process_group
        if group.size() > 1:
            named = None if group is torch.distributed.group.WORLD else group
            self.replicas.update(dict.fromkeys(averaged_by(wrapper), named))

    def shares_work(self, param: Tensor, group: Group, rule: str) -> bool:
        """Whether DDP's ranks can leave a matrix to one of them, and yet each have all of its state."""
        return (
            param in self.replicas
            and _engine.is_matrix_rule(group, rule)
            and not owned_state(param, group, rule)
        )

    def rank_plan(self, groups: list[Group], rule: str) -> RankPlan | None:
        """None if this rank can step by itself, as under DDP."""
        if not is_distributed():
            return None
        # A plan holds on to its parameters, so their ids cannot come to mean others.
        signature = [_engine.signature(groups), *(group.get(key) for group in groups for key in _PLANNED)]
        if signature != self._signature or (self._layout is not None and self._layout.is_stale()):
            self._layout = self._new_plan(groups, rule)
            self._signature = signature
        return self._layout

    def _new_plan(self, groups: list[Group], rule: str) -> RankPlan | None:
        params = [p for group in groups for p in group["params"]]
        flat_shards = {}
        if flattened := list(filter(is_flattened, params)):
            from schuss._distributed import fsdp1

            fsdp1_checks.check(groups, rule)
            flat_shards = fsdp1.flat_shards(flattened)
        is_sharded = flat_shards or any(g.get("shard") for g in groups) or any(map(is_dtensor, params))
        self._check_owned_state_stays(groups)
        shares = any(self.shares_work(p, group, rule) for group in groups for p in group["params"])
        if not is_sharded and self.norm is None and (not shares or any(g.get("offload") for g in groups)):
            return None
        if self.norm is not None and any(group.get("in_backward") for group in groups):
            raise ValueError(
                "'in_backward' cannot go with share_norm, which needs whole steps. Leave it out."
            )
        from schuss._distributed.rank_plan import RankPlan

        return RankPlan(groups, self, rule, flat_shards)

    def _check_owned_state_stays(self, groups: list[Group]) -> None:
        for number, group in enumerate(groups):
            plain = (p for p in group["params"] if not is_dtensor(p) and p in self.deeds)
            if not group.get("shard") and any(self.deeds[p].matrix.keeps_state for p in plain):
                raise ValueError(
                    f"group {number} no longer has 'shard', but each of its matrices has its state on one "
                    "rank. Set it again, or load full_state_dict() into a new optimizer."
                )

    def with_norm(
        self, norm: ProcessGroup, tensor_parallel: ProcessGroup | None, expert_parallel: ProcessGroup | None
    ) -> ProcessGroups:
        for group in (norm, *(group for group in (tensor_parallel, expert_parallel) if group is not None)):
            if not is_process_group(group):
                raise TypeError(f"share_norm got {group!r}. Pass process groups that this rank is in.")
        return self.fresh(norm=norm, tensor_parallel=tensor_parallel, expert_parallel=expert_parallel)

    def fresh(self, **changes: Any) -> ProcessGroups:
        return replace(self, shard=dict(self.shard), _signature=[], _layout=None, **changes)

    def __deepcopy__(self, memo: dict[int, Any]) -> ProcessGroups:
        """A copy of an optimizer talks to the same ranks."""
        replicas = {copy.deepcopy(param, memo): group for param, group in self.replicas.items()}
        return self.fresh(replicas=replicas, deeds=copy.deepcopy(self.deeds, memo))
