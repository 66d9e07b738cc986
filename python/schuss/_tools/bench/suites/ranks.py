"""The step on several ranks, with what it sends, under torchrun."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from schuss._distributed.collectives import Axis, is_distributed
from schuss._distributed.dtensors import local_tensor
from schuss._tools.bench import peers
from schuss._tools.bench.harness import Peer, Race, Result, Row
from schuss._tools.bench.meters import Step, largest_among_ranks
from schuss._tools.bench.ours import clipping_optimizer
from schuss._tools.bench.workloads import Workload


def _zero_redundancy(workload: Workload, *, views: bool) -> Step:
    return peers.clipped_zero_redundancy(workload.parameters(), views=views)


def _fused_on_shards(workload: Workload) -> Step:
    return peers.clipped_fused(workload.fully_sharded())


def _measure(
    make: Callable[[Workload], torch.optim.Optimizer], rivals: Sequence[Peer], workload: Workload
) -> Iterator[Result]:
    if not is_distributed():
        yield Result("on several ranks", note="start the benchmark with torchrun")
        return
    optimizer, ranks = make(workload), Axis().size
    yield from Race(lambda _: optimizer.step, rivals, in_place=False)(workload)
    held = sum(local_tensor(entry).nbytes for state in optimizer.state.values() for entry in state.values())
    most = largest_among_ranks(held)
    even = 8 * workload.elements / ranks
    yield Result(f"state on the fullest of {ranks} ranks, to an even share", most / even, at_most=1.1)


def rows(device: torch.device, models: Sequence[str]) -> list[Row]:
    zero = [
        Peer("ZeroRedundancyOptimizer, clip + fused", partial(_zero_redundancy, views=False), 1.0),
        Peer("the same with flat buckets", partial(_zero_redundancy, views=True), 1.0),
    ]
    fsdp = [Peer("clip_grad_norm_ + fused", _fused_on_shards, 1.0)]
    return [
        Row(
            "zero",
            "AdamW with clipping under ZeRO-1",
            partial(_measure, lambda workload: clipping_optimizer(workload.parameters(), shard=True), zero),
        ),
        Row(
            "fsdp",
            "AdamW with clipping under FSDP2",
            partial(_measure, lambda workload: clipping_optimizer(workload.fully_sharded()), fsdp),
        ),
    ]
