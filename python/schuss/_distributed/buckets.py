"""ZeRO-1's traffic: weights out to all ranks, and gradients in to the ranks that update them.

A bucket is a table with one row per rank, which holds that rank's part of several tensors, or of a range of
a large one. Two are under way at a time, so that packing overlaps sending.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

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
    tensor: Tensor
    share: int
    rows: slice
    columns: slice  # in the bucket

    def part(self, rank: int) -> Tensor:
        return self.tensor[rank * self.share : (rank + 1) * self.share][self.rows]

    def slot(self, table: Tensor) -> Tensor:
        return torch.unflatten(table[..., self.columns], -1, (-1, *self.tensor.shape[1:]))

    def pairs(self, table: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of the tensor, each with its place in the table: the full parts, then the short one."""
        slot, full = self.slot(table), len(self.tensor) // self.share
        yield self.tensor[: full * self.share].unflatten(0, (full, self.share))[:, self.rows], slot[:full]
        if full < len(table) and len(short := self.part(full)):
            yield short, slot[full, : len(short)]


def _buckets(tensors: Sequence[Tensor], ranks: int, dtype: torch.dtype) -> Iterator[list[_Piece]]:
    limit = BUCKET_BYTES // (ranks * dtype.itemsize)
    bucket: list[_Piece] = []
    used = 0
    for number, tensor in enumerate(tensors):
        share, row = share_of(len(tensor), ranks), math.prod(tensor.shape[1:])
        start = 0
        while start < share and row > 0:
            if bucket and used + row > limit:
                yield bucket
                bucket, used = [], 0
            count = min(share - start, max(1, (limit - used) // row))
            bucket.append(
                _Piece(number, tensor, share, slice(start, start + count), slice(used, used + count * row))
            )
            start, used = start + count, used + count * row
    if bucket:
        yield bucket


def _new_table(bucket: list[_Piece], ranks: int, dtype: torch.dtype) -> Tensor:
    # Rows of a multiple of 16 bytes keep NCCL on its fast path.
    width = 8 * share_of(bucket[-1].columns.stop, 8)
    return bucket[0].tensor.new_empty((ranks, width), dtype=dtype)


def _overlap(buckets: Iterable[list[_Piece]], send: Callable[[list[_Piece]], Callable[[], None]]) -> None:
    """`send` starts a bucket on its way, and returns what receives it."""
    waiting: list[Callable[[], None]] = []
    for bucket in buckets:
        waiting.append(send(bucket))
        if len(waiting) > 1:
            waiting.pop(0)()
    for receive in waiting:
        receive()


def gather(weights: Sequence[Tensor], sharers: Axis) -> None:
    """Copies each rank's part of every tensor to all the others. They share one dtype and device."""
    dtype = weights[0].dtype
    direct: list[Any] = []
    packed = []
    for weight in weights:
        if weight.is_cuda or not weight.is_contiguous() or weight.nbytes < DIRECT_BYTES * sharers.size:
            packed.append(weight)
            continue
        for rank, part in enumerate(weight.chunk(sharers.size)):
            direct.append(dist.broadcast(part, group=sharers.group, group_src=rank, async_op=True))

    def send(bucket: list[_Piece]) -> Callable[[], None]:
        table = _new_table(bucket, sharers.size, dtype)
        own = table[sharers.rank]
        for piece in bucket:
            part = piece.part(sharers.rank)
            piece.slot(own)[: len(part)].copy_(part)
        work: Any = dist.all_gather_into_tensor(table.view(-1), own, sharers.group, async_op=True)

        def receive() -> None:
            work.wait()
            for piece in bucket:
                for view, slot in piece.pairs(table):
                    view.copy_(slot)

        return receive

    _overlap(_buckets(packed, sharers.size, dtype), send)
    for work in direct:
        work.wait()


def reduce_scatter(grads: Sequence[Tensor], means: Sequence[Tensor], sharers: Axis) -> None:
    """Fills `means` with this rank's part of the mean of `grads` over the ranks, summed in float32."""

    def send(bucket: list[_Piece]) -> Callable[[], None]:
        table = _new_table(bucket, sharers.size, torch.float32)
        for piece in bucket:
            for view, slot in piece.pairs(table):
                slot.copy_(view)
        own = torch.empty_like(table[0])
        work: Any = dist.reduce_scatter_tensor(own, table.view(-1), group=sharers.group, async_op=True)

        def receive() -> None:
            work.wait()
            for piece in bucket:
                mean = means[piece.number][piece.rows]
                torch.div(piece.slot(own)[: len(mean)], sharers.size, out=mean)

        return receive

    _overlap(_buckets(grads, sharers.size, torch.float32), send)
