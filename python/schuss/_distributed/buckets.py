"""ZeRO's traffic: weights out to all ranks, and gradients in to the ranks that update them.

A bucket is a table with one row per rank, which holds that rank's part of several tensors, or of a range of
a large one. Several are under way at a time, so that packing overlaps sending.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from schuss._distributed.collectives import Axis
from schuss._distributed.placements import share_of

BUCKET_BYTES = 128 << 20
# On the CPU, copying a part of this size into a bucket and out again costs more than a message of its own.
DIRECT_BYTES = 256 << 10


@dataclass(frozen=True)
class _Piece:
    """The same range of every rank's part of a tensor that is cut along its first dimension."""

    number: int
    shape: Sequence[int]
    share: int
    rows: slice
    columns: slice  # in the bucket

    def part(self, tensor: Tensor, rank: int) -> Tensor:
        return tensor[rank * self.share : (rank + 1) * self.share][self.rows]

    def slot(self, table: Tensor) -> Tensor:
        return torch.unflatten(table[..., self.columns], -1, (-1, *self.shape[1:]))

    def pairs(self, tensor: Tensor, table: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of the tensor, each with its place in the table: the full parts, then the short one."""
        slot, ranks, full = self.slot(table), table.shape[0], self.shape[0] // self.share
        if full == ranks:  # the usual case, in few operators, since this runs in hooks
            parts = torch.unflatten(tensor, 0, (ranks, self.share))
            yield parts if self.rows == slice(0, self.share) else parts[:, self.rows], slot
            return
        yield tensor[: full * self.share].unflatten(0, (full, self.share))[:, self.rows], slot[:full]
        if len(short := self.part(tensor, full)):
            yield short, slot[full, : len(short)]


def _buckets(shapes: Sequence[Sequence[int]], ranks: int, elements: int) -> Iterator[list[_Piece]]:
    limit = elements // ranks
    bucket: list[_Piece] = []
    used = 0
    for number, shape in enumerate(shapes):
        share, row = share_of(shape[0], ranks), math.prod(shape[1:])
        start = 0
        while start < share and row > 0:
            if bucket and used + row > limit:
                yield bucket
                bucket, used = [], 0
            count = min(share - start, max(1, (limit - used) // row))
            bucket.append(
                _Piece(number, shape, share, slice(start, start + count), slice(used, used + count * row))
            )
            start, used = start + count, used + count * row
    if bucket:
        yield bucket


def _new_table(bucket: list[_Piece], ranks: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    # Rows of a multiple of 16 bytes keep NCCL on its fast path.
    return torch.empty((ranks, 8 * share_of(bucket[-1].columns.stop, 8)), dtype=dtype, device=device)


class InFlight:
    """The buckets that are under way, each as the function that waits for it and unpacks it."""

    def __init__(self, most: int = 2) -> None:
        self._most = most
        self._receivers: deque[Callable[[], None]] = deque()

    def make_room(self) -> None:
        while len(self._receivers) >= self._most:
            self._receivers.popleft()()

    def add(self, receive: Callable[[], None]) -> None:
        self._receivers.append(receive)

    def wait(self) -> None:
        while self._receivers:
            self._receivers.popleft()()


def gather(weights: Sequence[Tensor], sharers: Axis) -> None:
    """Copies each rank's part of every tensor to all the others. They share one dtype and device."""
    dtype, device = weights[0].dtype, weights[0].device
    direct: list[Any] = []
    packed: list[Tensor] = []
    for weight in weights:
        if weight.is_cuda or not weight.is_contiguous() or weight.nbytes < DIRECT_BYTES * sharers.size:
            packed.append(weight)
            continue
        for rank, part in enumerate(weight.chunk(sharers.size)):
            direct.append(dist.broadcast(part, group=sharers.group, group_src=rank, async_op=True))

    def send(bucket: list[_Piece]) -> Callable[[], None]:
        table = _new_table(bucket, sharers.size, dtype, device)
        own = table[sharers.rank]
        for piece in bucket:
            part = piece.part(packed[piece.number], sharers.rank)
            piece.slot(own)[: len(part)].copy_(part)
        work: Any = dist.all_gather_into_tensor(table.view(-1), own, sharers.group, async_op=True)

        def receive() -> None:
            work.wait()
            for piece in bucket:
                for view, slot in piece.pairs(packed[piece.number], table):
                    view.copy_(slot)

        return receive

    in_flight = InFlight()
    for bucket in _buckets([weight.shape for weight in packed], sharers.size, BUCKET_BYTES // dtype.itemsize):
        in_flight.make_room()
        in_flight.add(send(bucket))
    in_flight.wait()
    for work in direct:
        work.wait()


def _start_sum(table: Tensor, sharers: Axis) -> Callable[[], Tensor]:
    """Returns a function that waits for the sum of this rank's row over the ranks."""
    if table.is_cuda:
        received = torch.empty_like(table[:1])
        work: Any = dist.reduce_scatter_tensor(
            received[0], table.view(-1), group=sharers.group, async_op=True
        )
    else:
        # gloo's reduce-scatter is an all-reduce of a copy: it sends twice as much, and the order of its sums
        # depends on an element's place in the bucket.
        received = torch.empty_like(table)
        work = dist.all_to_all_single(received, table, group=sharers.group, async_op=True)

    def total() -> Tensor:
        work.wait()
        for row in received[1:]:
            received[0].add_(row)
        return received[0]

    return total


class Reduction(NamedTuple):
    """A gradient on its way to `mean`, which is this rank's part of the mean over the ranks, in float32."""

    grad: Tensor | None  # None counts as zeros
    mean: Tensor
    accumulates: bool = False  # adds to `mean`, and does not overwrite it
    on_arrival: Callable[[], None] | None = None  # called once all of `mean` is written


def _receive(total: Callable[[], Tensor], parts: list[tuple[_Piece, Reduction]], ranks: int) -> None:
    own = total()
    for piece, reduction in parts:
        mean, summed = reduction.mean[piece.rows], piece.slot(own)
        summed = summed if summed.shape == mean.shape else summed[: len(mean)]
        if reduction.accumulates:
            mean.add_(summed, alpha=1 / ranks)
        else:
            torch.div(summed, ranks, out=mean)
        if reduction.on_arrival and piece.rows.stop == piece.share:
            reduction.on_arrival()


class ReduceScatter:
    """Takes gradients of the given shapes one by one, and sends each bucket as soon as it is full.

    `bucket_bytes` counts what is received too, where that is as large as the table.
    """

    def __init__(
        self,
        shapes: Sequence[Sequence[int]],
        sharers: Axis,
        device: torch.device,
        in_flight: InFlight,
        bucket_bytes: int,
    ) -> None:
        self._sharers, self._device, self._in_flight = sharers, device, in_flight
        elements = bucket_bytes // (4 if device.type == "cuda" else 8)
        self._buckets = deque(_buckets(shapes, sharers.size, elements))
        self._added = 0
        self._table: Tensor | None = None
        self._parts: list[tuple[_Piece, Reduction]] = []  # what is in the table

    def add(self, reduction: Reduction) -> None:
        """Afterwards its gradient may be freed. Its mean is there once `in_flight` has been waited for."""
        while self._buckets and (piece := self._buckets[0][len(self._parts)]).number == self._added:
            self._pack(piece, reduction.grad)
            self._parts.append((piece, reduction._replace(grad=None)))
            if len(self._parts) == len(self._buckets[0]):
                self._send()
        self._added += 1

    def _pack(self, piece: _Piece, grad: Tensor | None) -> None:
        if self._table is None:
            self._in_flight.make_room()
            self._table = _new_table(self._buckets[0], self._sharers.size, torch.float32, self._device)
        if grad is None:
            piece.slot(self._table).zero_()
            return
        for view, slot in piece.pairs(grad, self._table):
            slot.copy_(view)

    def _send(self) -> None:
        assert self._table is not None
        total = _start_sum(self._table, self._sharers)
        self._in_flight.add(partial(_receive, total, self._parts, self._sharers.size))
        self._buckets.popleft()
        self._table, self._parts = None, []
