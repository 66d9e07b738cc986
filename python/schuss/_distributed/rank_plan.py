"""Which part of each parameter is this rank's, and which ranks it has to talk to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._utils import (
    _compute_local_shape_and_global_offset,
    compute_local_shape_and_global_offset,
)

from schuss import _engine
from schuss._distributed import owners
from schuss._distributed.collectives import Axis, Replicas
from schuss._distributed.courier import MeshCourier
from schuss._step import groups as _groups
from schuss._step.driver import Group, Ranks

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from schuss._distributed.process_groups import ProcessGroups


def share_of(length: int, ranks: int) -> int:
    """The length of the first rank's part. As with torch.chunk, the last ranks get less, or nothing."""
    return -(-length // ranks)


def _dim_to_cut(shape: Sequence[int], ranks: int) -> int:
    """The first, unless the rows of a stack of matrices divide far better, as with a few large experts."""

    def excess(dim: int) -> float:
        return share_of(shape[dim], ranks) * ranks / max(1, shape[dim])

    rows = max(0, len(shape) - 2)
    return rows if excess(0) > 1.05 * excess(rows) else 0


def _is_expert(param: Tensor) -> bool:
    """The mark that Megatron and DeepSpeed give them."""
    return not getattr(param, "allreduce", True)


@dataclass(frozen=True)
class LocalShard:
    """This rank's part of a tensor."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    whole: torch.Size
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    cuts: dict[int, int]  # for each dimension of the mesh that cuts the tensor, the dimension that it cuts

    @classmethod
    def of(cls, whole: torch.Size, mesh: DeviceMesh, placements: Sequence[Placement]) -> LocalShard:
        shape, offset = compute_local_shape_and_global_offset(whole, mesh, placements)
        cuts = {i: cut.dim % len(whole) for i, cut in enumerate(placements) if hasattr(cut, "dim")}
        return cls(mesh, tuple(placements), whole, tuple(shape), tuple(offset), cuts)

    @property
    def column_parts(self) -> int:
        parts = 1
        for mesh_dim, dim in self.cuts.items():
            parts *= self.mesh.size(mesh_dim) if dim == len(self.whole) - 1 else 1
        return parts

    @property
    def even_columns(self) -> bool:
        return not self.whole or self.whole[-1] % self.column_parts == 0

    def box_at(self, coordinates: Sequence[int]) -> tuple[slice, ...]:
        """Where the part of any rank of the mesh lies in the whole."""
        shape, offset = _compute_local_shape_and_global_offset(
            self.whole, self.mesh.shape, list(coordinates), self.placements
        )
        return tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's part of a tensor with the parameter's shape, or with a value for each of its blocks."""
        for dim in set(self.cuts.values()):
            size, of = whole.shape[dim], max(1, self.whole[dim])
            whole = whole.narrow(dim, min(self.offset[dim], of) * size // of, self.shape[dim] * size // of)
        return whole

    def wrap(self, part: Tensor) -> DTensor:
        """The inverse of `cut`, without the other ranks' memory."""
        shape = self.whole
        if part.shape != self.shape:
            shape = torch.Size((*shape[:-1], part.shape[-1] * self.column_parts))
        stride = torch.empty(shape, device="meta").stride()
        wrapped = DTensor.from_local(part, self.mesh, self.placements, shape=shape, stride=stride)
        # FSDP can keep its shards on the CPU under a mesh of GPUs.
        return wrapped.to(part.device)  # type: ignore[return-value]


@dataclass
class PlacedParameter:
    param: Tensor
    name: str
    group: int
    seen: tuple[torch.dtype, torch.device]
    local_shard: LocalShard | None = None
    spans: Sequence[Axis] = ()  # the dimensions of its mesh
    sharers: Axis | None = None  # under ZeRO-1, the ranks that share its update
    courier: MeshCourier | None = None  # under a matrix rule
    owner: int = 0
    sharded_over: int = 0
    counted: bool = True

    @property
    def is_owner(self) -> bool:
        return self.courier is None or self.owner == self.courier.rank

    def is_cut_by(self, axis: Axis) -> bool:
        return self.local_shard is not None and any(self.spans[dim] is axis for dim in self.local_shard.cuts)


class RankPlan:
    """Made without a word to any other rank, and kept while the parameters stay the same."""

    def __init__(self, groups: list[Group], process_groups: ProcessGroups, rule: str) -> None:
        self.agreed = False
        self._axes: dict[tuple[int, ...], Axis] = {}
        self._axis_of_group: dict[ProcessGroup | None, Axis] = {}
        self._meshes: dict[tuple[Axis, str], DeviceMesh] = {}
        self.parameters: dict[int, PlacedParameter] = {}
        for number, group in enumerate(groups):
            for position, param in enumerate(group["params"]):
                name = _groups.parameter_name(group, position, len(self.parameters))
                placed = self.parameters[id(param)] = PlacedParameter(
                    param, name, number, (param.dtype, param.device)
                )
                if isinstance(param, DTensor):
                    self._follow(placed, param, group)
                elif group.get("shard"):
                    self._split(
                        placed, self._axis(process_groups.shard.get(number, process_groups.shard.get(None)))
                    )
                elif process_groups.shares_work(param, group, rule):
                    placed.spans = [self._axis(process_groups.replicas[param])]
        self._find_owners(groups, process_groups, rule)

        # In an order on which ranks agree even if their parameters do not: nearest neighbours first.
        self.spans = sorted(self._axes.values(), key=lambda a: (a.ranks[-1] - a.ranks[0], a.size))
        self.axes = [a for a in self.spans if any(m.is_cut_by(a) for m in self.parameters.values())]
        for placed in self.parameters.values():
            placed.sharded_over = sum(placed.is_cut_by(axis) << bit for bit, axis in enumerate(self.axes))
        self.stages = None if process_groups.norm is None else Axis(process_groups.norm)
        self.norm_group: Ranks | None = self.stages or self._replicas()
        if self.stages is not None:
            self._count_once(self.stages, process_groups)
        self.everyone = [*self.spans, *([self.stages] if self.stages else [])]

    def is_stale(self) -> bool:
        return any(m.seen != (m.param.dtype, m.param.device) for m in self.parameters.values())

    def _axis(self, group: ProcessGroup | None) -> Axis:
        if group not in self._axis_of_group:
            axis = Axis(group)
            self._axis_of_group[group] = self._axes.setdefault(axis.ranks, axis)
        return self._axis_of_group[group]

    def _follow(self, placed: PlacedParameter, param: DTensor, group: Group) -> None:
        if group.get("shard"):
            raise ValueError(
                f"{placed.name} is a DTensor, whose state is placed like itself. Leave 'shard' out, and "
                "use fully_shard to divide it among data-parallel ranks."
            )
        mesh = param.device_mesh
        if mesh.get_coordinate() is None or any(placement.is_partial() for placement in param.placements):
            raise ValueError(
                f"{placed.name} is a DTensor of which this rank holds no values, or only a summand. "
                "Shard or replicate it, and give each rank's optimizer only the parameters of its own mesh."
            )
        placed.local_shard = LocalShard.of(param.shape, mesh, param.placements)
        placed.spans = [self._axis(mesh.get_group(dim)) for dim in range(mesh.ndim)]

    def _split(self, placed: PlacedParameter, sharers: Axis) -> None:
        param = placed.param
        key = (sharers, param.device.type)
        if key not in self._meshes:
            group = sharers.group or torch.distributed.group.WORLD
            self._meshes[key] = DeviceMesh.from_group(group, param.device.type)  # type: ignore[arg-type]
        placement = Shard(_dim_to_cut(param.shape, sharers.size)) if param.ndim else Replicate()
        placed.local_shard = LocalShard.of(param.shape, self._meshes[key], [placement])
        placed.spans, placed.sharers = [sharers], sharers

    def _find_owners(self, groups: list[Group], process_groups: ProcessGroups, rule: str) -> None:
        is_matrix = [_engine.is_matrix_rule(group, rule) for group in groups]
        shared = {i: m for i, m in enumerate(self.parameters.values()) if m.spans and is_matrix[m.group]}
        matrices = (
            owners.Matrix(
                placed.param,
                team=tuple(axis.ranks for axis in placed.spans),
                work=_engine.matrix_work(groups[placed.group], rule, placed.param.shape),
                keeps_state=bool(owners.owned_state(placed.param, groups[placed.group], rule)),
                turn=max(0, placed.group + 1 - process_groups.first_groups),
            )
            for placed in shared.values()
        )
        process_groups.deeds = owners.assign(matrices, process_groups.deeds)
        couriers = {spans: MeshCourier(spans) for spans in {tuple(m.spans) for m in shared.values()}}
        for number, placed in shared.items():
            placed.courier, placed.owner = (
                couriers[tuple(placed.spans)],
                process_groups.deeds[placed.param].owner,
            )
            placed.courier.add(number, placed.owner, placed.local_shard)

    def _replicas(self) -> Replicas | None:
        trainable = [m for m in self.parameters.values() if m.param.requires_grad]
        axes = [axis for axis in self.spans if not all(m.is_cut_by(axis) for m in trainable)]
        return Replicas(axes) if axes else None

    def _count_once(self, stages: Axis, process_groups: ProcessGroups) -> None:
        """Of the ranks in the norm group that come to the same sum for a tensor, the first counts it."""
        tensor, expert = (
            None if g is None else Axis(g)
            for g in (process_groups.tensor_parallel, process_groups.expert_parallel)
        )
        inside = {axis for axis in self.spans if set(axis.ranks) <= set(stages.ranks)}
        for placed in self.parameters.values():
            param = placed.param
            is_slice, is_expert = getattr(param, "tensor_model_parallel", False), _is_expert(param)
            spans = placed.spans or (() if is_slice or is_expert else self.spans)
            copies = [axis for axis in spans if axis in inside]
            copies += [tensor] if tensor and not is_slice else []
            copies += [expert] if expert and not is_expert else []
            placed.counted = not getattr(param, "shared", False) and all(axis.rank == 0 for axis in copies)
            for axis, differs in ((tensor, is_slice), (expert, is_expert)):
                sharers = placed.sharers.ranks if placed.sharers else ()
                if differs and axis and len({*axis.ranks} & {*sharers}) > 1:
                    raise ValueError(
                        f"{placed.name} differs between the ranks over which 'shard' would split it. Give "
                        "its group, as 'shard', the process group of the ranks with copies of it."
                    )
