"""Which indices of one dimension of a DTensor each rank holds.

`Shard` leaves a rank one run of indices, but `_StridedShard` can leave it several. The engine knows only
contiguous shards, so it sees such a dimension in *rank order*: the ranks' parts, one after the other. That
changes nothing for a rule that treats all rows and all columns alike. Matrix rules and checkpoints get the
tensor's own order back.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

Runs = list[range]


def check_placements(param: DTensor, name: str) -> None:
    if param.device_mesh.get_coordinate() is None:
        raise ValueError(
            f"{name} is a DTensor of which this rank holds no values. Give each rank's optimizer only the "
            "parameters of its own mesh."
        )
    for placement in param.placements:
        if type(placement) not in (Replicate, Shard, _StridedShard):
            problem = "this rank holds only a summand" if placement.is_partial() else "its layout is unknown"
            raise ValueError(
                f"{name} is a DTensor with the placement {type(placement).__name__}, so {problem}. "
                "Redistribute it to Shard or Replicate."
            )


def split_factor(placement: Placement) -> int:
    return int(getattr(placement, "split_factor", 1))


def share_of(length: int, ranks: int) -> int:
    """The length of the first rank's part. As with torch.chunk, the last ranks get less, or nothing."""
    return -(-length // ranks)


def dim_to_cut(shape: Sequence[int], ranks: int) -> int:
    """For ZeRO: the first, unless the rows of a stack divide far better, as with a few large experts."""

    def excess(dim: int) -> float:
        return share_of(shape[dim], ranks) * ranks / max(1, shape[dim])

    rows = max(0, len(shape) - 2)
    return rows if excess(0) > 1.05 * excess(rows) else 0


def _chunk(runs: Runs, chunks: int, number: int) -> Runs:
    """One chunk of the indices in `runs`, as torch.chunk would cut a list of them."""
    share = share_of(sum(map(len, runs)), chunks)
    start, found = number * share, []
    for run in runs:
        found.append(run[max(0, start) : max(0, start + share)])
        start -= len(run)
    return found


def _joined(runs: Runs) -> Runs:
    joined: Runs = []
    for run in filter(None, runs):
        if joined and joined[-1].stop == run.start:
            joined[-1] = range(joined[-1].start, run.stop)
        else:
            joined.append(run)
    return joined


@dataclass(frozen=True)
class Division:
    """The parts of one dimension, listed by mesh coordinate with the last mesh dimension running fastest."""

    parts: Sequence[Runs]
    boxes: Sequence[slice]  # where the engine takes each part to lie
    interleaved: bool  # whether some part has several runs, so that the boxes are in rank order
    # Whether interleaved parts are cut again. fully_shard, distribute_tensor and full_tensor then each
    # take the ranks to hold other indices.
    ambiguous: bool = False

    def rank_order(self, device: torch.device) -> Tensor:
        """For each position in rank order, its index in the tensor."""
        runs = itertools.chain.from_iterable(self.parts)
        return torch.cat([torch.arange(run.start, run.stop, device=device) for run in runs])


@functools.cache
def divide(length: int, cuts: tuple[tuple[int, int], ...]) -> Division:
    """Each cut is a number of ranks and a split factor: every rank takes a chunk of each of that many pieces.
    A later cut divides what an earlier one has left."""
    parts = [[range(length)]]
    for ranks, factor in cuts:
        pieces = ([_chunk(part, factor, number) for number in range(factor)] for part in parts)
        parts = [
            _joined([run for piece in part for run in _chunk(piece, ranks, rank)])
            for part in pieces
            for rank in range(ranks)
        ]
    if all(len(part) < 2 for part in parts):
        boxes = [slice(part[0].start, part[0].stop) if part else slice(length, length) for part in parts]
        return Division(parts, boxes, interleaved=False)
    ends = itertools.accumulate((sum(map(len, part)) for part in parts), initial=0)
    factors = [factor for ranks, factor in cuts if ranks > 1]
    boxes = [slice(*pair) for pair in itertools.pairwise(ends)]
    return Division(parts, boxes, interleaved=True, ambiguous=max(factors[:-1], default=1) > 1)
