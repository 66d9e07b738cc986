"""What the fullest rank holds at the peak of an iteration, without activations."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

import torch

from schuss import _engine
from schuss._checkpoint.formats import MASTERS
from schuss._distributed import buckets, overlap, owners
from schuss._distributed.placements import dim_to_cut
from schuss._memory.tensors import Ranks, Weight, backward_bytes, ddp_buckets, gradients_at_once

Options = dict[str, Any]
Group = tuple[Options, Sequence[Weight]]

_FREES = "overlap_and_free"


@dataclass(frozen=True)
class Footprint:
    """In bytes. All but `host` is on the device."""

    weights: int
    gradients: int
    masters: int
    state: int
    working: int
    host: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.masters + self.state + self.working

    def to_dict(self) -> dict[str, int]:
        return {**vars(self), "total": self.total}


@dataclass(frozen=True)
class _Placed:
    """A trained weight, and the part of it that the first rank updates."""

    weight: Weight
    part: Weight
    group: int
    options: Options
    is_matrix: bool
    specs: list[_engine.StateSpec]
    offloaded: bool

    @property
    def has_owned_state(self) -> bool:
        return any(spec.owned for spec in self.specs)


def _place(groups: Sequence[Group], ranks: Ranks) -> list[_Placed]:
    placed = []
    for number, (options, weights) in enumerate(groups):
        is_matrix = _engine.is_matrix_rule(options, options["rule"])
        offloaded = ranks.on_gpu and bool(options.get("offload"))
        known: dict[object, list[_engine.StateSpec]] = {}  # A model has few distinct shapes.
        for weight in weights:
            part = weight.local(ranks)
            if options.get("shard"):
                part = weight.part(ranks.size, dim_to_cut(weight.shape, ranks.size) if weight.shape else 0)
            if (kind := (weight.shape, weight.dtype)) not in known:
                dtype = str(weight.dtype).removeprefix("torch.")
                shard = (weight.shape, [0] * len(weight.shape), True)
                known[kind] = _engine.state_specs(options, options["rule"], dtype, part.shape, shard)
            placed.append(_Placed(weight, part, number, options, is_matrix, known[kind], offloaded))
    return placed


def _nbytes(spec: _engine.StateSpec) -> int:
    dtype: torch.dtype = getattr(torch, spec.dtype)
    return torch.Size(spec.shape).numel() * dtype.itemsize


def _has_owner(one: _Placed, ranks: Ranks) -> bool:
    """Whether it is a matrix that one rank works on for all."""
    is_sharded = ranks.fsdp or bool(one.options.get("shard"))
    return one.is_matrix and ranks.size > 1 and (is_sharded or not (one.has_owned_state or one.offloaded))


def _owners(matrices: Sequence[_Placed], ranks: Ranks) -> list[int]:
    team = (tuple(range(min(ranks.size, len(matrices)))),)
    described = [
        owners.Matrix(
            torch.empty(0, device="meta", requires_grad=True),
            team,
            _engine.matrix_work(one.options, one.options["rule"], one.weight.shape),
            one.has_owned_state,
            turn=0,
        )
        for one in matrices
    ]
    assigned = owners.assign(described, {})
    return [assigned[matrix.param].owner for matrix in described]


def _matrix_working(matrices: Sequence[_Placed], owned_by: Sequence[int], ranks: Ranks) -> list[int]:
    """For each rank up to the last owner. An offloaded matrix is worked on by the host."""
    groups = {one.group: one.options for one in matrices}
    positions = {number: position for position, number in enumerate(groups)}
    together, one_by_one = [], set()
    for one, owner in zip(matrices, owned_by, strict=True):
        fields = (positions[one.group], one.weight.shape, one.part.shape, owner)
        if one.options.get("in_backward") and not one.offloaded:
            one_by_one.add(fields)
        elif not one.offloaded:
            together.append(fields)
    by_call = (
        _engine.matrix_working_bytes(list(groups.values()), call, ranks.size, ranks.on_gpu)
        for call in (together, *([fields] for fields in one_by_one))
    )
    return list(map(max, zip_longest(*by_call, fillvalue=0)))


def _buckets_in_step(placed: Sequence[_Placed], ranks: Ranks) -> int:
    """Two of ZeRO's are under way at a time."""
    sent = [one.weight.nbytes for one in placed if one.options.get("shard")]
    gathered = sum(size for size in sent if ranks.on_gpu or size < buckets.DIRECT_BYTES * ranks.size)
    reduced = sum(4 * one.weight.elements for one in placed if one.options.get("reduce_grads") is True)
    # gloo receives as much as it sends.
    most = max(gathered, reduced if ranks.on_gpu else 2 * reduced)
    return min(most, 2 * buckets.BUCKET_BYTES) if ranks.size > 1 else 0


def _buckets_in_backward(placed: Sequence[_Placed], ranks: Ranks) -> int:
    sent = [one for one in placed if one.options.get("reduce_grads") in ("overlap", _FREES)]
    if not sent or ranks.size == 1:
        return 0
    count = overlap.buckets_in_flight(frees=any(one.options["reduce_grads"] == _FREES for one in sent))
    return count * overlap.bucket_bytes(sum(one.weight.elements for one in sent))


def _gradients(weights: Sequence[Weight], placed: Sequence[_Placed], ranks: Ranks) -> int:
    options = {one.weight.name: one.options for one in placed}
    held, freed, averaged_by_ddp = 0, [], []
    for weight in (weight for weight in weights if weight.trainable):
        own = options.get(weight.name, {})
        if own.get("in_backward") or (own.get("reduce_grads") == _FREES and ranks.size > 1):
            freed.append(weight.local(ranks))
        else:
            held += weight.local(ranks).elements * (4 if own.get("main_grad") else weight.dtype.itemsize)
        if not own.get("reduce_grads"):
            averaged_by_ddp.append(weight)
    means = sum(4 * one.part.elements for one in placed if one.options.get("reduce_grads") and ranks.size > 1)
    return held + gradients_at_once(freed) + ddp_buckets(averaged_by_ddp, ranks) + means


def of_schuss(weights: Sequence[Weight], groups: Sequence[Group], ranks: Ranks) -> Footprint:
    """`weights` are all that the model has, and `groups` those that the optimizer has."""
    placed = _place(groups, ranks)
    shared = [one for one in placed if _has_owner(one, ranks)]
    owned_by = _owners(shared, ranks)
    owner_of = {one.weight.name: owner for one, owner in zip(shared, owned_by, strict=True)}

    # By the field of a Footprint, and by the rank that alone has it, if one does.
    held: Counter[tuple[str, int | None]] = Counter()
    for one in placed:
        for spec in one.specs:
            field = "host" if one.offloaded else "masters" if spec.name in MASTERS else "state"
            held[field, owner_of.get(one.weight.name) if spec.owned else None] += _nbytes(spec)
        if one.offloaded:  # The weight and its gradient come down.
            is_wide = one.options.get("reduce_grads") or one.options.get("main_grad")
            held["host", None] += one.part.nbytes + (4 * one.part.elements if is_wide else one.part.nbytes)

    own = [one for one in placed if one.is_matrix and one.weight.name not in owner_of]
    for_own = _matrix_working(own, [0] * len(own), replace(ranks, size=1))
    by_owner = _matrix_working(shared, owned_by, ranks)
    backward = backward_bytes(weights, ranks) + _buckets_in_backward(placed, ranks)
    zero = _buckets_in_step(placed, ranks)
    is_gathered_in_step = ranks.fsdp and any(one.options.get("in_backward") for one in placed)
    stored = sum(weight.local(ranks).nbytes for weight in weights)
    gradients = _gradients(weights, placed, ranks)

    def on(rank: int) -> Footprint:
        masters, state, host = (held[key, None] + held[key, rank] for key in ("masters", "state", "host"))
        step = max([zero, *for_own, *by_owner[rank : rank + 1]])
        working = backward + step if is_gathered_in_step else max(backward, step)
        return Footprint(stored, gradients, masters, state, working, host)

    return max(map(on, {0, *owned_by}), key=lambda footprint: (footprint.total, footprint.host))


def of_torch(weights: Sequence[Weight], groups: Sequence[Group], ranks: Ranks) -> Footprint:
    """The fused AdamW, whose two moments have the weight's type. ZeroRedundancyOptimizer stands for `shard`:
    it gives each whole tensor, the largest first, to the rank that has least."""
    by_name = {weight.name: weight for weight in weights}
    members = [(by_name[own.name], options.get("shard")) for options, group in groups for own in group]
    loads = [0] * min(ranks.size, len(members))
    for size in sorted((weight.nbytes for weight, shard in members if shard), reverse=True):
        loads[loads.index(min(loads))] += size
    moment = max(loads) + sum(weight.local(ranks).nbytes for weight, shard in members if not shard)
    return Footprint(
        weights=sum(weight.local(ranks).nbytes for weight in weights),
        gradients=_gradients(weights, (), ranks),
        masters=0,
        state=2 * moment,
        working=backward_bytes(weights, ranks),
    )
