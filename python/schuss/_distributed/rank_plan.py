"""Which part of each parameter is this rank's, and which ranks it has to talk to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from schuss import _engine
from schuss._distributed import owners
from schuss._distributed.collectives import Axis, Replicas
from schuss._distributed.courier import MeshCourier
from schuss._distributed.placements import Division, check_placements, dim_to_cut, divide, split_factor
from schuss._step import groups as _groups
from schuss._step.driver import Group, Ranks

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from schuss._distributed.process_groups import ProcessGroups


def _is_expert(param: Tensor) -> bool:
    """The mark that Megatron and DeepSpeed give them."""
    return not getattr(param, "allreduce", True)


@dataclass(frozen=True)
class LocalShard:
    """This rank's part of a tensor."""

    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    whole: torch.Size
    cuts: dict[int, int]  # for each dimension of the mesh that cuts the tensor, the dimension that it cuts
    divisions: dict[int, Division]  # for each dimension that is cut

    @classmethod
    def of(cls, whole: torch.Size, mesh: DeviceMesh, placements: Sequence[Placement]) -> LocalShard:
        cuts = {i: cut.dim % len(whole) for i, cut in enumerate(placements) if hasattr(cut, "dim")}
        divisions = {
            dim: divide(
                whole[dim], tuple((mesh.size(i), split_factor(placements[i])) for i in cuts if cuts[i] == dim)
            )
            for dim in cuts.values()
        }
        return cls(mesh, tuple(placements), whole, cuts, divisions)

    @cached_property
    def coordinates(self) -> tuple[int, ...]:
        return tuple(self.mesh.get_coordinate() or ())

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(box.stop - box.start for box in self.box_at(self.coordinates))

    @cached_property
    def offset(self) -> tuple[int, ...]:
        return tuple(box.start for box in self.box_at(self.coordinates))

    @cached_property
    def interleaved(self) -> list[int]:
        """The dimensions that the engine sees in rank order."""
        return [dim for dim, division in self.divisions.items() if division.interleaved]

    @property
    def column_parts(self) -> int:
        columns = self.divisions.get(len(self.whole) - 1)
        return len(columns.parts) if columns else 1

    @cached_property
    def even_columns(self) -> bool:
        """Whether all ranks have equally many columns, and no block of 8-bit state would span two runs."""
        columns = self.divisions.get(len(self.whole) - 1)
        if columns is None or not columns.interleaved:
            return not self.whole or self.whole[-1] % self.column_parts == 0
        runs = {tuple(map(len, part)) for part in columns.parts}
        lengths = set(runs.pop())
        return not runs and len(lengths) == 1 and lengths.pop() % _engine.BLOCK == 0

    def check_whole_is_defined(self, name: str) -> None:
        if any(division.ambiguous for division in self.divisions.values()):
            raise ValueError(
                f"{name} has the placements {self.placements}, which cut a _StridedShard again along its "
                "dimension. torch has no one order for the whole of it, which matrix rules and whole "
                "checkpoints need. Shard it along another dimension, with fully_shard's shard_placement_fn."
            )

    def _part_number(self, dim: int, coordinates: Sequence[int]) -> int:
        number = 0
        for mesh_dim in (mesh_dim for mesh_dim, cut in self.cuts.items() if cut == dim):
            number = number * self.mesh.size(mesh_dim) + coordinates[mesh_dim]
        return number

    def box_at(self, coordinates: Sequence[int]) -> tuple[slice, ...]:
        """Where the engine takes the part of any rank of the mesh to lie in the whole."""
        boxes = {dim: cut.boxes[self._part_number(dim, coordinates)] for dim, cut in self.divisions.items()}
        return tuple(boxes.get(dim, slice(0, size)) for dim, size in enumerate(self.whole))

    def cut(self, whole: Tensor) -> Tensor:
        """This rank's part of a tensor with the parameter's shape, or with a value for each of its blocks.
        It is a view, unless a dimension is interleaved."""
        for dim, division in self.divisions.items():
            size, of = whole.shape[dim], max(1, self.whole[dim])
            runs = division.parts[self._part_number(dim, self.coordinates)] or [range(0)]
            pieces = [whole.narrow(dim, run.start * size // of, len(run) * size // of) for run in runs]
            whole = torch.cat(pieces, dim) if len(pieces) > 1 else pieces[0]
        return whole

    def reordered(self, tensor: Tensor, *, to_rank_order: bool, without: int | None = None) -> Tensor:
        """Takes a whole tensor into rank order, or back. It may lack the dimension `without`."""
        dims = [dim for dim in range(len(self.whole)) if dim != without]
        for dim in (dim for dim in self.interleaved if dim != without):
            order = self.divisions[dim].rank_order(tensor.device)
            tensor = tensor.index_select(dims.index(dim), order if to_rank_order else order.argsort())
        return tensor

    def wrap(self, part: Tensor) -> DTensor:
        """The inverse of `cut`, without the other ranks' memory."""
        shape = self.whole
        if part.shape != self.shape:
            shape = torch.Size((*shape[:-1], part.shape[-1] * self.column_parts))
        stride = torch.empty(shape, device="meta").stride()
        # from_local would move a part on the host to the mesh's GPU.
        outline = DTensor.from_local(part.to("meta"), self.mesh, self.placements, shape=shape, stride=stride)
        return DTensor(part, outline._spec, requires_grad=False)


@dataclass
class PlacedParameter:
    param: Tensor
    name: str
    group: int
    seen: tuple[torch.dtype, torch.device]  # when the plan was made
    local_shard: LocalShard | None = None
    spans: Sequence[Axis] = ()  # the dimensions of its mesh
    sharers: Axis | None = None  # under ZeRO-1, the ranks that share its update
    courier: MeshCourier | None = None  # under a matrix rule
    owner: int = 0
    has_owned_state: bool = False
    sharded_over: int = 0  # a bit for each of the plan's `axes` that cuts it
    counted: bool = True  # whether this rank adds it to the norm

    @property
    def is_owner(self) -> bool:
        return self.courier is None or self.owner == self.courier.rank

    def is_cut_by(self, axis: Axis) -> bool:
        return self.local_shard is not None and any(self.spans[dim] is axis for dim in self.local_shard.cuts)


def _check_can_be_gathered(placed: PlacedParameter) -> None:
    """Shards travel by their rank in each process group, which torch numbers in ascending order."""
    shard = placed.local_shard
    if shard is None or placed.sharers is not None:
        return
    shard.check_whole_is_defined(placed.name)
    for dim in shard.cuts:
        line = shard.mesh.mesh.movedim(dim, -1)[shard.coordinates[:dim] + shard.coordinates[dim + 1 :]]
        if tuple(line.tolist()) != placed.spans[dim].ranks:
            raise ValueError(
                f"{placed.name} is sharded over a DeviceMesh that lists the ranks {line.tolist()}, but their "
                f"process group lists {list(placed.spans[dim].ranks)}. For a matrix rule, use that order."
            )


class RankPlan:
    """Made without a collective, and kept while the parameters stay the same.

    Attributes:
        spans: The process groups of all its parameters' meshes.
        axes: Those among them that cut some parameter.
        stages: The group that `share_norm` was given.
        everyone: `spans` and `stages`.
    """

    def __init__(
        self,
        groups: list[Group],
        process_groups: ProcessGroups,
        rule: str,
        flat_shards: Mapping[int, LocalShard],
    ) -> None:
        self.agreed = False
        self.flat_shards = flat_shards  # FSDP1's, by `id`
        self._under_zero: list[PlacedParameter] = []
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
                    self._place_dtensor(placed, param, group)
                elif shard := flat_shards.get(id(param)):
                    placed.local_shard, placed.spans = shard, [self._axis(shard.mesh.get_group(0))]
                elif group.get("shard"):
                    sharers = process_groups.shard.get(number, process_groups.shard.get(None))
                    self._place_under_zero(placed, self._axis(sharers))
                elif process_groups.shares_work(param, group, rule):
                    placed.spans = [self._axis(process_groups.replicas[param])]
        self._find_owners(groups, process_groups, rule)

        # In an order on which ranks agree even if their parameters do not: nearest neighbours first.
        self.spans = sorted(self._axes.values(), key=lambda a: (a.ranks[-1] - a.ranks[0], a.size))
        self.axes = [a for a in self.spans if any(p.is_cut_by(a) for p in self.parameters.values())]
        for placed in self.parameters.values():
            placed.sharded_over = sum(placed.is_cut_by(axis) << bit for bit, axis in enumerate(self.axes))
        self.stages = None if process_groups.norm is None else Axis(process_groups.norm)
        self.norm_group: Ranks | None = self.stages or self._replicas()
        if self.stages is not None:
            self._count_once(self.stages, process_groups)
        self.everyone = [*self.spans, *([self.stages] if self.stages else [])]

    @property
    def divides_state(self) -> bool:
        """Whether ranks hold different parts of one parameter's state."""
        return any(
            axis.size > 1 and (placed.has_owned_state or placed.is_cut_by(axis))
            for placed in self.parameters.values()
            for axis in placed.spans
        )

    def is_stale(self) -> bool:
        """ZeRO-1's meshes and buckets go by dtype and device."""
        return any(placed.seen != (placed.param.dtype, placed.param.device) for placed in self._under_zero)

    def _axis(self, group: ProcessGroup | None) -> Axis:
        if group not in self._axis_of_group:
            axis = Axis(group)
            self._axis_of_group[group] = self._axes.setdefault(axis.ranks, axis)
        return self._axis_of_group[group]

    def _place_dtensor(self, placed: PlacedParameter, param: DTensor, group: Group) -> None:
        if group.get("shard"):
            raise ValueError(
                f"{placed.name} is a DTensor, whose state is placed like itself. Leave 'shard' out, and "
                "use fully_shard to divide it among data-parallel ranks."
            )
        check_placements(param, placed.name)
        mesh, held = param.device_mesh, tuple(param._local_tensor.shape)
        placed.local_shard = LocalShard.of(param.shape, mesh, param.placements)
        if held != placed.local_shard.shape and not (0 in held and 0 in placed.local_shard.shape):
            raise ValueError(
                f"this rank's shard of {placed.name} has shape {held}, but the placements {param.placements} "
                f"give it {placed.local_shard.shape}. Divide it as distribute_tensor does."
            )
        placed.spans = [self._axis(mesh.get_group(dim)) for dim in range(mesh.ndim)]

    def _place_under_zero(self, placed: PlacedParameter, sharers: Axis) -> None:
        param = placed.param
        key = (sharers, param.device.type)
        if key not in self._meshes:
            group = sharers.group or torch.distributed.group.WORLD
            self._meshes[key] = DeviceMesh.from_group(group, param.device.type)  # type: ignore[arg-type]
        placement = Shard(dim_to_cut(param.shape, sharers.size)) if param.ndim else Replicate()
        placed.local_shard = LocalShard.of(param.shape, self._meshes[key], [placement])
        placed.spans, placed.sharers = [sharers], sharers
        self._under_zero.append(placed)

    def _find_owners(self, groups: list[Group], process_groups: ProcessGroups, rule: str) -> None:
        is_matrix = [_engine.is_matrix_rule(group, rule) for group in groups]
        shared = {i: p for i, p in enumerate(self.parameters.values()) if p.spans and is_matrix[p.group]}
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
        couriers = {spans: MeshCourier(spans) for spans in {tuple(p.spans) for p in shared.values()}}
        for number, placed in shared.items():
            _check_can_be_gathered(placed)
            ownership = process_groups.deeds[placed.param]
            placed.courier, placed.owner = couriers[tuple(placed.spans)], ownership.owner
            placed.has_owned_state = ownership.matrix.keeps_state
            placed.courier.add(number, placed.owner, placed.local_shard)

    def _replicas(self) -> Replicas | None:
        trainable = [p for p in self.parameters.values() if p.param.requires_grad]
        axes = [axis for axis in self.spans if not all(p.is_cut_by(axis) for p in trainable)]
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
            sharers = placed.sharers.ranks if placed.sharers else ()
            for axis, differs in ((tensor, is_slice), (expert, is_expert)):
                if differs and axis and len({*axis.ranks} & {*sharers}) > 1:
                    raise ValueError(
                        f"{placed.name} differs between the ranks over which 'shard' would split it. Give "
                        "its group, as 'shard', the process group of the ranks with copies of it."
                    )
