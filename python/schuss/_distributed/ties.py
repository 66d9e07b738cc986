"""An optimizer's process groups, which have no place in `param_groups`, since those are saved."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from schuss._distributed.collectives import is_distributed, is_process_group
from schuss._local import Group, Host, State

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from schuss._distributed.layout import Layout

_PLAIN = (Tensor, torch.nn.Parameter)


@dataclass
class Ties:
    shard: dict[int | None, ProcessGroup] = field(default_factory=dict)  # by group, and the default
    norm: ProcessGroup | None = None
    tensor_parallel: ProcessGroup | None = None
    expert_parallel: ProcessGroup | None = None
    _signature: list[Any] = field(default_factory=list)
    _layout: Layout | None = None

    def take(self, options: Group, number: int | None) -> None:
        """Leaves `shard=True` in the place of a process group."""
        self.shard.pop(number, None)
        if is_process_group(options.get("shard")):
            self.shard[number], options["shard"] = options["shard"], True

    def host(self, groups: list[Group], state: State, rule: str) -> Host | None:
        """None if this rank can step by itself, as under DDP."""
        layout = self.layout(groups)
        if layout is None:
            return None
        from schuss._distributed.host import ShardedHost

        return ShardedHost(state, rule, groups, layout)

    def layout(self, groups: list[Group]) -> Layout | None:
        if not is_distributed():
            return None
        # A layout holds on to its parameters, so their ids cannot come to mean others.
        signature = [
            (g.get("shard"), g.get("reduce_grads"), [(id(p), type(p), p.requires_grad) for p in g["params"]])
            for g in groups
        ]
        if signature != self._signature or (self._layout is not None and self._layout.is_stale()):
            self._layout = self._lay_out(groups)
            self._signature = signature
        return self._layout

    def _lay_out(self, groups: list[Group]) -> Layout | None:
        params = [p for group in groups for p in group["params"]]
        if any(getattr(p, "_fsdp_flattened", False) for p in params):
            raise ValueError(
                "FullyShardedDataParallel shows the optimizer flat pieces without their place in the tensor, "
                "so norms and checkpoints would be wrong. Use torch.distributed.fsdp.fully_shard."
            )
        is_sharded = any(g.get("shard") for g in groups) or any(type(p) not in _PLAIN for p in params)
        if not is_sharded and self.norm is None:
            return None
        for key in ("offload", "in_backward"):
            if any(group.get(key) for group in groups):
                raise ValueError(f"'{key}' cannot go with DTensors, 'shard' or share_norm. Leave it out.")
        from schuss._distributed.layout import Layout

        return Layout(groups, self)

    def with_norm(
        self, norm: ProcessGroup, tensor_parallel: ProcessGroup | None, expert_parallel: ProcessGroup | None
    ) -> Ties:
        for group in (norm, *(group for group in (tensor_parallel, expert_parallel) if group is not None)):
            if not is_process_group(group):
                raise TypeError(f"share_norm got {group!r}. Pass process groups that this rank is in.")
        return self.fresh(norm=norm, tensor_parallel=tensor_parallel, expert_parallel=expert_parallel)

    def fresh(self, **changes: Any) -> Ties:
        return replace(self, shard=dict(self.shard), _signature=[], _layout=None, **changes)

    def __deepcopy__(self, memo: dict[int, Any]) -> Ties:
        """A copy of an optimizer talks to the same ranks."""
        return self.fresh()
