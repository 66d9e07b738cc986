"""The step on several ranks, with what it sends, under torchrun."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import schuss
from schuss._distributed.collectives import Axis, is_distributed, largest
from schuss._tools.bench import peers
from schuss._tools.bench.harness import Peer, Race, Result, Row
from schuss._tools.bench.meters import Step
from schuss._tools.bench.workloads import Workload


def _adamw(parameters: list[Tensor], **options: Any) -> torch.optim.Optimizer:
    return schuss.AdamW(parameters, **peers.ADAMW, max_grad_norm=peers.MAX_GRAD_NORM, **options)


def _zero_redundancy(workload: Workload, *, flat: bool) -> Step:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    parameters = workload.parameters()
    optimizer = ZeroRedundancyOptimizer(
        parameters, torch.optim.AdamW, parameters_as_bucket_view=flat, **peers.ADAMW, fused=True
    )
    return peers.clipped(parameters, optimizer)


def _fully_sharded(workload: Workload) -> list[Tensor]:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from schuss._distributed.driver import local_tensor

    model = nn.Module()
    for number, shape in enumerate(workload.shapes.values()):
        model.register_parameter(f"p{number}", nn.Parameter(workload.random(shape)))
    fully_shard(model, mesh=init_device_mesh(workload.device.type, (Axis().size,)))
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter)
        part = local_tensor(parameter.grad)
        part.copy_(workload.random(part.shape, seed=1))
    return list(model.parameters())


def _fused_on_shards(workload: Workload) -> Step:
    parameters = _fully_sharded(workload)
    return peers.clipped(parameters, torch.optim.AdamW(parameters, **peers.ADAMW, fused=True))


def _measure(
    make: Callable[[Workload], torch.optim.Optimizer], rivals: Sequence[Peer], workload: Workload
) -> Iterator[Result]:
    if not is_distributed():
        yield Result("on several ranks", note="start the benchmark with torchrun")
        return
    from schuss._distributed.driver import local_tensor

    optimizer, everyone = make(workload), Axis()
    yield from Race(lambda _: optimizer.step, rivals, in_place=False)(workload)
    held = sum(local_tensor(entry).nbytes for state in optimizer.state.values() for entry in state.values())
    most = largest(torch.tensor([held], dtype=torch.float64), [everyone]).item()
    even = 8 * workload.elements / everyone.size
    yield Result(f"state on the fullest of {everyone.size} ranks, to an even share", most / even, at_most=1.1)


def rows(device: torch.device, models: Sequence[str]) -> list[Row]:
    zero = [
        Peer("ZeroRedundancyOptimizer, clip + fused", partial(_zero_redundancy, flat=False), 1.0),
        Peer("the same with flat buckets", partial(_zero_redundancy, flat=True), 1.0),
    ]
    fsdp = [Peer("clip_grad_norm_ + fused", _fused_on_shards, 1.0)]
    return [
        Row(
            "zero",
            "AdamW with clipping under ZeRO-1",
            partial(_measure, lambda workload: _adamw(workload.parameters(), shard=True), zero),
        ),
        Row(
            "fsdp",
            "AdamW with clipping under FSDP2",
            partial(_measure, lambda workload: _adamw(_fully_sharded(workload)), fsdp),
        ),
    ]
