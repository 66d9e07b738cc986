"""Carries matrices to their owners, and their changes back.

A part travels along one dimension of the mesh at a time, first to last, each time to the owner's coordinate,
and comes back the same way. So the mesh's own process groups serve, with one collective each per trip.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from schuss._distributed.collectives import Axis
from schuss._step.driver import Parcel

if TYPE_CHECKING:
    from schuss._distributed.rank_plan import LocalShard

Point = tuple[int, ...]  # a rank's coordinates in the mesh
Lots = list[list[Tensor]]  # for each rank along an axis, the tensors that go to it or come from it


class _Route:
    """A part is known by its holder's point, with 0 for the dimensions along which ranks have copies."""

    def __init__(self, owner: Point, local_shard: LocalShard | None) -> None:
        self.owner, self._local_shard = owner, local_shard
        self.cuts = local_shard.cuts if local_shard else {}
        self._boxes: dict[Point, tuple[slice, ...]] = {}

    def part_at(self, point: Point) -> Point:
        return tuple(index if dim in self.cuts else 0 for dim, index in enumerate(point))

    def box(self, part: Point) -> tuple[slice, ...]:
        if part not in self._boxes:
            self._boxes[part] = self._local_shard.box_at(part) if self._local_shard else ()
        return self._boxes[part]

    def reorder(self, whole: Tensor | None, *, to_rank_order: bool) -> None:
        """Interleaved parts travel as boxes in rank order, but a matrix rule needs the matrix's own."""
        if whole is not None and self._local_shard and self._local_shard.interleaved:
            whole.copy_(self._local_shard.reordered(whole, to_rank_order=to_rank_order))


class _Trip:
    """One parcel on this rank, for one way."""

    def __init__(self, route: _Route, here: Point, part: Tensor, whole: Tensor | None) -> None:
        self.route, self.part, self.whole = route, part, whole
        self.own = route.part_at(here)
        self._in_transit = {self.own: part}

    def room(self, part: Point) -> Tensor:
        if self.whole is not None:
            return self.whole[self.route.box(part)]
        if part not in self._in_transit:
            self._in_transit[part] = self.part.new_empty([s.stop - s.start for s in self.route.box(part)])
        return self._in_transit[part]

    @property
    def has_both(self) -> bool:
        """Whether this is the owner, and its part is not the whole's very memory."""
        return self.whole is not None and self.whole.shape != self.part.shape


def _size(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _slots(tensors: Sequence[Tensor], flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor with its place in `flat`."""
    start = 0
    for tensor in tensors:
        yield tensor, flat[start : start + tensor.numel()].view(tensor.shape)
        start += tensor.numel()


def _buffer(axis: Axis, like: Tensor, size: int) -> Tensor:
    return axis.carrier(like.new_empty(0)).new_empty(size)


def _trade(axis: Axis, sent: Lots, received: Lots, like: Tensor) -> None:
    sizes_out, sizes_in = ([_size(lot) for lot in lots] for lots in (sent, received))
    out, arrived = (_buffer(axis, like, sum(sizes)) for sizes in (sizes_out, sizes_in))
    for tensor, slot in _slots([*itertools.chain(*sent)], out):
        slot.copy_(tensor)
    dist.all_to_all_single(arrived, out, sizes_in, sizes_out, axis.group)
    for tensor, slot in _slots([*itertools.chain(*received)], arrived):
        tensor.copy_(slot)


def _spread(axis: Axis, lots: Lots, like: Tensor) -> None:
    """Gives every rank each rank's lot. All-to-all would need room for one copy per receiver."""
    sizes = [_size(lot) for lot in lots]
    is_even = max(sizes) * axis.size <= 2 * sum(sizes)
    sizes = [max(sizes)] * axis.size if is_even else sizes
    table = _buffer(axis, like, sum(sizes))
    rows = (table if is_even else table.zero_()).split(sizes)
    for tensor, slot in _slots(lots[axis.rank], rows[axis.rank]):
        slot.copy_(tensor)
    if is_even:
        dist.all_gather_into_tensor(table, rows[axis.rank], axis.group)
    else:
        # Padding would cost more than a sum with zeros, which as whole numbers changes no bit.
        dist.all_reduce(table.view(torch.int32), group=axis.group)
    for rank, (lot, row) in enumerate(zip(lots, rows, strict=True)):
        for tensor, slot in _slots(lot if rank != axis.rank else (), row):
            tensor.copy_(slot)


class MeshCourier:
    """schuss::Courier for the ranks of one mesh, which it numbers with the last dimension running fastest."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self._axes = axes
        self._here = tuple(axis.rank for axis in axes)
        self._points = list(itertools.product(*(range(axis.size) for axis in axes)))
        self._routes: dict[int, _Route] = {}
        self.size = math.prod(axis.size for axis in axes)
        self.rank = self._points.index(self._here)

    def add(self, parameter: int, owner: int, local_shard: LocalShard | None) -> None:
        """Without a `local_shard`, every rank has the whole."""
        self._routes[parameter] = _Route(self._points[owner], local_shard)

    def gather(self, parcels: list[Parcel]) -> None:
        # Of several copies, only the owner's travels.
        trips = [
            trip
            for trip in self._trips(parcels)
            if all(dim in trip.route.cuts or at == trip.route.owner[dim] for dim, at in enumerate(self._here))
        ]
        for trip in trips:
            if trip.has_both:
                trip.room(trip.own).copy_(trip.part)
        for dim, axis in enumerate(self._axes):
            if cut := [trip for trip in self._passing(trips, dim) if dim in trip.route.cuts]:
                as_hub, as_spoke = self._lots(cut, dim)
                _trade(axis, as_spoke, as_hub, cut[0].part)
        for trip in trips:
            trip.route.reorder(trip.whole, to_rank_order=False)

    def scatter(self, parcels: list[Parcel]) -> None:
        trips = self._trips(parcels)
        for trip in trips:
            trip.route.reorder(trip.whole, to_rank_order=True)
        for dim, axis in reversed(list(enumerate(self._axes))):
            passing = self._passing(trips, dim)
            if cut := [trip for trip in passing if dim in trip.route.cuts]:
                _trade(axis, *self._lots(cut, dim), cut[0].part)
            if copied := [trip for trip in passing if dim not in trip.route.cuts]:
                lots: Lots = [[] for _ in range(axis.size)]
                for trip in copied:
                    lots[trip.route.owner[dim]] += self._bundle(trip, dim, 0)
                _spread(axis, lots, copied[0].part)
        for trip in trips:
            if trip.has_both:
                trip.part.copy_(trip.room(trip.own))

    def announce(self, owner: int, value: Any) -> Any:
        """The owner's `value`, on every rank."""
        box, point = [value], self._points[owner]
        for dim, axis in reversed(list(enumerate(self._axes))):
            if self._here[:dim] == point[:dim]:
                dist.broadcast_object_list(box, group=axis.group, group_src=point[dim])
        return box[0]

    def _trips(self, parcels: list[Parcel]) -> list[_Trip]:
        return [_Trip(self._routes[number], self._here, part, whole) for number, part, whole in parcels]

    def _passing(self, trips: list[_Trip], dim: int) -> list[_Trip]:
        """Those that travel along this rank's line in that dimension. All of the line find the same."""
        if self._axes[dim].size == 1:
            return []
        return [trip for trip in trips if trip.route.owner[:dim] == self._here[:dim]]

    def _bundle(self, trip: _Trip, dim: int, rank: int) -> list[Tensor]:
        """The parts for which `rank` of the line answers: its own, and those along earlier dimensions."""
        route = trip.route
        earlier = (range(self._axes[d].size if d in route.cuts else 1) for d in range(dim))
        points = ((*start, rank, *self._here[dim + 1 :]) for start in itertools.product(*earlier))
        return [trip.room(route.part_at(point)) for point in points]

    def _lots(self, trips: list[_Trip], dim: int) -> tuple[Lots, Lots]:
        """What this rank trades with each other one as a hub, at the owner's coordinate, and as a spoke."""
        axis = self._axes[dim]
        as_hub: Lots = [[] for _ in range(axis.size)]
        as_spoke: Lots = [[] for _ in range(axis.size)]
        for trip in trips:
            hub = trip.route.owner[dim]
            if hub != axis.rank:
                as_spoke[hub] += self._bundle(trip, dim, axis.rank)
                continue
            for rank in range(axis.size):
                as_hub[rank] += self._bundle(trip, dim, rank) if rank != hub else []
        return as_hub, as_spoke
