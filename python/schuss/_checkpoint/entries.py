"""From saved state, whole or sharded, to this rank's part of it, and from the parts to the whole."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from schuss import _engine
from schuss._checkpoint import fsdp1
from schuss._checkpoint.formats import MASTERS, decoded, scale_name
from schuss._distributed.driver import ShardedStandIn
from schuss._distributed.dtensors import local_tensor
from schuss._distributed.fsdp1 import FlatShard
from schuss._distributed.rank_plan import LocalShard, PlacedParameter
from schuss._step.driver import Group, StandIn, owned_keys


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
    if local_shard is None:
        return own
    if isinstance(local_shard, FlatShard):
        return own | fsdp1.own_piece(stand_in, local_shard, wholes)
    own |= _cut(wholes, stand_in, local_shard, name)
    return reorder_lines(own, local_shard, stand_in.group, stand_in.driver.rule, to_rank_order=True)


def reorder_lines(
    entries: Mapping[str, Any], shard: LocalShard, group: Group, rule: str, *, to_rank_order: bool
) -> dict[str, Any]:
    """Adafactor's state for each row and column is whole on every rank, as are the radii of a stack. The
    engine keeps them in rank order, and a state dict in the tensor's own."""
    entries = dict(entries)
    radii = entries.get("hyperball_R")
    if 0 in shard.interleaved and isinstance(radii, Tensor) and radii.shape == shard.whole[:1]:
        order = shard.divisions[0].rank_order(radii.device)
        entries["hyperball_R"] = radii[order if to_rank_order else order.argsort()]
    for spec in _engine.state_specs(group, rule, "float32", shard.whole) if shard.interleaved else ():
        entry = entries.get(spec.name)
        if spec.extent not in ("row", "column") or spec.owned or not isinstance(entry, Tensor):
            continue
        if list(entry.shape) == spec.shape:
            without = len(shard.whole) - (1 if spec.extent == "row" else 2)
            entries[spec.name] = shard.reordered(entry, to_rank_order=to_rank_order, without=without)
    return entries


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
        local_shard.check_whole_is_defined(name)
        scale_key = scale_name(key)
        scales = wholes.get(scale_key)
        if scales is not None and local_shard.column_parts > 1 and scale_key not in extents:
            # Rows are cut inside their blocks, so they are decoded while they are whole.
            whole = decoded(stand_in.group.get("rule", stand_in.driver.rule), key, whole, scales)
            parts[scale_key] = None
        elif scales is not None and scales.shape[:-1] == local_shard.whole[:-1]:
            parts[scale_key] = local_shard.cut(scales)
        parts[key] = local_shard.cut(whole)
    return parts


def room_for(
    outline: Mapping[str, Tensor], placed: PlacedParameter | None, groups: list[Group], rule: str
) -> dict[str, Tensor]:
    """Empty tensors on the CPU for what this rank needs of one parameter's saved tensors, of which `outline`
    has the shapes and dtypes. A matrix's owned state is read whole, and by its owner alone."""
    shard = placed.local_shard if placed else None
    if isinstance(shard, FlatShard):  # A piece is no box of the saved tensor, so that is read whole.
        return {key: _room(like, None, False) for key, like in outline.items() if shard.shape[0]}
    shards: dict[str, LocalShard | None] = dict.fromkeys(outline, shard)
    if placed and placed.has_owned_state:
        specs = _engine.state_specs(groups[placed.group], rule, "float32", placed.param.shape)
        # Saved options may call for owned state that the live ones do not know of, so what is cut is named.
        shards |= dict.fromkeys(outline.keys() - {*MASTERS, *(s.name for s in specs if not s.owned)})
        for key in () if placed.is_owner else owned_keys(specs):
            shards.pop(key, None)
    return {key: _room(outline[key], shard, scale_name(key) in outline) for key, shard in shards.items()}


def _room(like: Tensor, shard: LocalShard | None, has_scales: bool) -> Tensor:
    """Only this rank's part, unless torch cannot read it or 8-bit rows may have to be decoded whole."""
    if (
        shard is None
        or shard.interleaved
        or (like.ndim, like.shape[:-1]) != (len(shard.whole), shard.whole[:-1])
        or (shard.column_parts > 1 and (has_scales or like.shape != shard.whole))
    ):
        return torch.empty(like.shape, dtype=like.dtype, device="cpu")
    return shard.wrap(torch.empty(shard.cut(like).shape, dtype=like.dtype, device="cpu"))


def fill(room: Tensor, whole: Tensor) -> Tensor:
    local_tensor(room).copy_(shard_of(room).cut(whole) if isinstance(room, DTensor) else whole)
    return room


def shard_of(tensor: DTensor) -> LocalShard:
    return LocalShard.of(tensor.shape, tensor.device_mesh, tensor.placements)


def gathered(entry: DTensor) -> Tensor:
    shard = shard_of(entry)
    shard.check_whole_is_defined(f"a parameter of shape {tuple(entry.shape)}")
    if entry.device.type != shard.mesh.device_type:  # NCCL cannot send offloaded state.
        entry = entry.to(shard.mesh.device_type)  # type: ignore[assignment]
    if entry.dtype != torch.int16:
        return entry.full_tensor()
    # No back end sends int16, but all of them send two bytes under another name.
    return shard.wrap(local_tensor(entry).view(torch.float16)).full_tensor().view(torch.int16)


def with_contiguous_shards(entries: Mapping[str, Any]) -> dict[str, Any]:
    """torch.distributed.checkpoint takes every shard for one box. This replaces those that are not."""

    def contiguous(entry: Any) -> Any:
        if not isinstance(entry, DTensor) or not (shard := shard_of(entry)).interleaved:
            return entry
        placements = [Shard(shard.cuts[i]) if i in shard.cuts else p for i, p in enumerate(entry.placements)]
        boxes = LocalShard.of(entry.shape, entry.device_mesh, placements)
        return boxes.wrap(boxes.cut(gathered(entry)).clone(memory_format=torch.contiguous_format))

    return {key: contiguous(entries[key]) for key in sorted(entries, key=str)}  # in one order on all ranks


def placed_like(entries: Mapping[str, Any], originals: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `with_contiguous_shards`, which writes into the originals."""
    restored = {key: entries[key] for key in originals}
    for key, original in originals.items():
        if isinstance(original, DTensor) and shard_of(original).interleaved:
            restored[key] = fill(original, gathered(entries[key]))
    return restored
