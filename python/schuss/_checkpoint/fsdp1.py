"""State dicts under FSDP1, where a rank's state is flat pieces."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from schuss._checkpoint.formats import FP32_REMAINDER, MASTERS, decoded, scale_name

if TYPE_CHECKING:
    from schuss._distributed.fsdp1 import FlatShard
    from schuss._distributed.rank_plan import RankPlan
    from schuss._step.driver import StandIn


def for_optim_state_dict(own: dict[str, Any], plan: RankPlan) -> dict[str, Any]:
    """What `FullyShardedDataParallel.optim_state_dict` can put together: no empty pieces, and one dtype."""
    placed, state = list(plan.parameters.values()), {}
    for key, entries in own["state"].items():
        if not isinstance(key, int) or id(placed[key].param) not in plan.flat_shards:
            state[key] = entries
        elif plan.flat_shards[id(placed[key].param)].shape[0]:
            state[key] = _in_fp32(entries)
    return {**own, "state": state}


def _in_fp32(entries: Mapping[str, Any]) -> dict[str, Any]:
    wide = {
        key: entry.float() if getattr(entry, "dtype", None) == torch.bfloat16 else entry
        for key, entry in entries.items()
    }
    if (remainder := wide.pop("weight_remainder", None)) is not None:
        wide[FP32_REMAINDER] = remainder.float() * (256 if remainder.dtype == torch.int8 else 1)
    return wide


def own_piece(stand_in: StandIn, shard: FlatShard, wholes: Mapping[str, Tensor]) -> dict[str, Tensor | None]:
    """Cuts those saved tensors that have the parameter's own shape. None stands for one that has to go."""
    per_element = {FP32_REMAINDER, *MASTERS, *(s.name for s in stand_in.specs() if s.extent == "element")}
    pieces: dict[str, Tensor | None] = {}
    for key, whole in wholes.items():
        if key not in per_element or whole.shape != shard.unflattened:
            continue
        if scale_name(key) in wholes:
            rule = stand_in.group.get("rule", stand_in.driver.rule)
            whole = decoded(rule, key, whole, wholes[scale_name(key)])
            pieces[scale_name(key)] = None
        pieces[key] = shard.cut(whole)
    return pieces
