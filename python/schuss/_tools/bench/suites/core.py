"""AdamW with each thing that the engine folds into its sweeps, and Lion."""

from collections.abc import Sequence
from functools import partial

import torch

import schuss
from schuss._tools.bench import compiled, peers
from schuss._tools.bench.harness import Contender, Peer, Race, Row, Sweep, ceiling
from schuss._tools.bench.meters import Step
from schuss._tools.bench.ours import ADAMW_SWEEPS, adamw, clipped_adamw, clipping_optimizer
from schuss._tools.bench.workloads import Workload

_CLIPPED = (Sweep(read=[4]), *ADAMW_SWEEPS)
_SPLIT_MASTER = (Sweep(read=[2]), Sweep(read=[2], rewritten=[2, 2, 4, 4]))
_LION = (Sweep(read=[4], rewritten=[4, 4]),)


def _adamw_with_metrics(workload: Workload) -> Step:
    named = list(zip(workload.shapes, workload.parameters(), strict=True))
    optimizer = clipping_optimizer(named, metrics_every=1)
    return lambda: (optimizer.step(), optimizer.metrics())


def lion(workload: Workload) -> Step:
    step: Step = schuss.Lion(workload.parameters(), **peers.LION).step
    return step


def rows(device: torch.device, models: Sequence[str]) -> list[Row]:
    on_cpu = device.type == "cpu"

    def target(cpu: float | None, cuda: float | None) -> float | None:
        return cpu if on_cpu else cuda

    def cpu_only(peer: Peer) -> list[Peer]:
        return [peer] if on_cpu else []

    def torch_compile(make: Contender) -> list[Peer]:
        return cpu_only(Peer("torch.compile, flat buffer", make, 1.0, slow=True))

    plain = [
        Peer("torch fused", peers.fused, 1.0),
        *torch_compile(compiled.FlatAdamW),
        ceiling(ADAMW_SWEEPS, device, target(1 / 1.05, 0.9)),
    ]
    clipping = [
        Peer("clip_grad_norm_ + fused", peers.clip_and_fused, target(1.4, 1.2)),
        Peer("fused with grad_scale", peers.folded_norm, 1.0),
        *torch_compile(partial(compiled.FlatAdamW, clip=True)),
        *cpu_only(Peer("clip + DeepSpeedCPUAdam", peers.deepspeed, 1.0, needs="deepspeed", slow=True)),
        ceiling(_CLIPPED, device, target(None, 0.9)),
    ]
    bf16 = [
        Peer("copy, clip, fused, copy back", peers.master_weights, target(2.0, 1.7)),
        *torch_compile(partial(compiled.FlatAdamW, dtype=torch.bfloat16, clip=True)),
        ceiling(_SPLIT_MASTER, device, target(None, 0.9)),
    ]
    metrics = [
        Peer("torch reductions + fused", peers.reductions_and_fused, target(7, 5)),
        *torch_compile(compiled.adamw_with_metrics),
        Peer("schuss without metrics", clipped_adamw, target(1 / 1.15, None)),
    ]
    small = [
        Peer("clip_grad_norm_ + fused", peers.clip_and_fused, target(5, None)),
        Peer("fused with grad_scale", peers.folded_norm, target(1.0, None)),
    ]
    lion_peers = [
        Peer("the formula in eager torch", peers.eager_lion, target(6, None)),
        *torch_compile(compiled.lion),
        ceiling(_LION, device, target(None, 0.9)),
    ]
    clipped_bf16 = partial(clipped_adamw, dtype=torch.bfloat16)
    return [
        Row("adamw", "AdamW in fp32", Race(adamw, plain, ADAMW_SWEEPS)),
        Row("clip", "AdamW with clipping", Race(clipped_adamw, clipping, _CLIPPED)),
        Row(
            "bf16", "AdamW in bf16 with master weights and clipping", Race(clipped_bf16, bf16, _SPLIT_MASTER)
        ),
        Row("metrics", "AdamW with clipping and all metrics", Race(_adamw_with_metrics, metrics, _CLIPPED)),
        Row(
            "small", "AdamW with clipping, small tensors", Race(clipped_adamw, small, _CLIPPED), ["2000x1024"]
        ),
        Row("lion", "Lion", Race(lion, lion_peers, _LION)),
    ]
