"""From saved state, whole or sharded, to this rank's part of it, and from the parts to the whole."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from schuss import _engine
from schuss._distributed.driver import ShardedStandIn, local_tensor
from schuss._distributed.rank_plan import LocalShard
from schuss._step.driver import StandIn, owned_keys


def _is_part(entry: DTensor, local_shard: LocalShard) -> bool:
    """A DTensor that was pickled remembers the rank that held it."""
    mesh = entry.device_mesh
    return (
        (mesh.shape, entry.placements) == (local_shard.mesh.shape, local_shard.placements)
        and list(mesh.get_coordinate() or ()) == list(local_shard.mesh.get_coordinate() or ())
        and entry.shape[:-1] == local_shard.whole[:-1]
    )


def own_part(stand_in: StandIn, saved: Mapping[str, Any], name: str) -> dict[str, Any]:
    local_shard = stand_in.local_shard if isinstance(stand_in, ShardedStandIn) else None
    own, wholes = dict(saved), {}
    for key, entry in saved.items():
        if not isinstance(entry, Tensor):
            continue
        own[key] = local_tensor(entry)
        if isinstance(entry, DTensor) and local_shard and _is_part(entry, local_shard):
            continue
        if own[key].shape != entry.shape:
            raise ValueError(
                f"the saved '{key}' of {name} is a shard, and not the one that this rank needs. Save with "
                "schuss.save_checkpoint, or save what full_state_dict() returns."
            )
        wholes[key] = own[key]
    return own if local_shard is None else own | _cut(wholes, stand_in, local_shard, name)


def _cut(wholes: dict[str, Tensor], stand_in: StandIn, local_shard: LocalShard, name: str) -> dict[str, Any]:
    specs = stand_in.specs()
    extents, owned = {spec.name: spec.extent for spec in specs}, owned_keys(specs)
    parts: dict[str, Any] = {}
    for key, whole in wholes.items():
        if key in owned:
            continue
        if whole.shape != local_shard.whole:
            if extents.get(key) == "element":
                raise ValueError(
                    f"the saved '{key}' of {name} is of shape {tuple(whole.shape)}, but must be of shape "
                    f"{tuple(local_shard.whole)}. Check that the model is the same."
                )
            continue
        scale_key = f"{key}_scale"
        scales = wholes.get(scale_key)
        if scales is not None and local_shard.column_parts > 1 and scale_key not in extents:
            # Rows are cut inside their blocks, so they are decoded while they are whole.
            codes, whole = (
                whole.cpu().contiguous(),
                torch.empty(whole.shape, dtype=torch.float32, device="cpu"),
            )
            rule = stand_in.group.get("rule", stand_in.driver.rule)
            _engine.convert_field(rule, key, [codes, scales.cpu().contiguous()], [whole])
            parts[scale_key] = None
        elif scales is not None and scales.shape[:-1] == local_shard.whole[:-1]:
            parts[scale_key] = local_shard.cut(scales)
        parts[key] = local_shard.cut(whole)
    return parts


def gathered(entry: DTensor) -> Tensor:
    if entry.dtype != torch.int16:
        return entry.full_tensor()
    # No back end sends int16, but all of them send two bytes under another name.
    part = local_tensor(entry).view(torch.float16)
    disguised = LocalShard.of(entry.shape, entry.device_mesh, entry.placements).wrap(part)
    return disguised.full_tensor().view(torch.int16)
