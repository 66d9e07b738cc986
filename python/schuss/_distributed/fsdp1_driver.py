"""A step, and the ways to and from whole state, for the flat pieces of FSDP1."""

from typing import Any

import torch
from torch import Tensor

from schuss import _engine
from schuss._distributed.driver import ShardedDriver
from schuss._distributed.fsdp1 import FlatShard
from schuss._distributed.rank_plan import PlacedParameter
from schuss._step import fsdp1_checks
from schuss._step.driver import Group, StandIn


def _is_piece(entry: Any) -> bool:
    """As FSDP tells state that it has to put together from state that is the same on all ranks."""
    return isinstance(entry, Tensor) and entry.ndim > 0


def _outline(entry: Any) -> Any:
    """What a rank with an empty piece has for an entry."""
    if not isinstance(entry, Tensor):
        return entry
    return torch.empty(0, dtype=entry.dtype, device="cpu") if _is_piece(entry) else entry.cpu()


class Fsdp1Driver(ShardedDriver):
    def step(self, engine: _engine.Engine, **inputs: Any) -> list[Tensor]:
        fsdp1_checks.check(self.groups, self.rule)
        return super().step(engine, **inputs)

    def stand_in(self, param: Tensor, grad: Tensor | None, group: Group, name: str) -> StandIn:
        shard = self.plan.parameters[id(param)].local_shard
        if isinstance(shard, FlatShard) and param.shape != shard.shape:
            raise ValueError(
                f"{name} has shape {tuple(param.shape)}, but this rank's flat piece of it has {shard.shape}. "
                "Use the optimizer outside FullyShardedDataParallel.summon_full_params."
            )
        return super().stand_in(param, grad, group, name)

    def _flat(self) -> list[tuple[int, PlacedParameter, FlatShard]]:
        placed = enumerate(self.plan.parameters.values())
        return [(number, p, p.local_shard) for number, p in placed if isinstance(p.local_shard, FlatShard)]

    def after_load(self) -> None:
        """FSDP loads nothing for an empty piece, but every rank needs its count and its average norm."""
        self._agree()
        for axis in self.plan.axes:
            flat = [(number, p, shard) for number, p, shard in self._flat() if p.spans[0] is axis]
            own = {
                number: {key: _outline(entry) for key, entry in self.state.get(placed.param, {}).items()}
                for number, placed, shard in flat
                if shard.shape[0] and not shard.offset[0]
            }
            outlines = {number: found for theirs in axis.exchange(own) for number, found in theirs.items()}
            for number, placed, shard in flat:
                if shard.shape[0]:
                    continue
                self.state.pop(placed.param, None)
                for key, entry in outlines.get(number, {}).items():
                    moved = entry.to(placed.param.device) if isinstance(entry, Tensor) else entry
                    self.state[placed.param][key] = moved

    def with_owned(self, param: Tensor, entries: dict[str, Any]) -> dict[str, Any]:
        placed = self.plan.parameters[id(param)]
        shard, axis = placed.local_shard, placed.spans[0] if placed.spans else None
        if not isinstance(shard, FlatShard) or axis is None or not shard.whole[0]:
            return super().with_owned(param, entries)
        holders = [(rank, piece) for rank, piece in enumerate(shard.pieces) if piece.stop > piece.start]
        # A rank with an empty piece gets no gradient, so unless the step has sums its count falls behind.
        outlines = axis.exchange({key: _outline(entry) for key, entry in entries.items()})
        whole: dict[str, Any] = outlines[holders[0][0]]
        for key in [key for key, entry in whole.items() if _is_piece(entry)]:
            values = torch.empty(shard.whole, dtype=whole[key].dtype, device="cpu")
            for rank, piece in holders:
                values[piece] = axis.broadcast(entries[key] if rank == axis.rank else values[piece], rank)
            whole[key] = values.view(shard.unflattened)
        return whole
