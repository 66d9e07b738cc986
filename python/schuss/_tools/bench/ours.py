"""schuss's AdamW, with the settings that the peers have."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

import schuss
from schuss._tools.bench import peers
from schuss._tools.bench.harness import Sweep
from schuss._tools.bench.meters import Step
from schuss._tools.bench.workloads import Workload

ADAMW_SWEEPS = (Sweep(read=[4], rewritten=[4, 4, 4]),)


def clipping_optimizer(parameters: ParamsT, **options: Any) -> schuss.Optimizer:
    return schuss.AdamW(parameters, **peers.ADAMW, max_grad_norm=peers.MAX_GRAD_NORM, **options)


def adamw(workload: Workload, dtype: torch.dtype = torch.float32, **options: Any) -> Step:
    step: Step = schuss.AdamW(workload.parameters(dtype), **peers.ADAMW, **options).step
    return step


def clipped_adamw(workload: Workload, dtype: torch.dtype = torch.float32, **options: Any) -> Step:
    step: Step = clipping_optimizer(workload.parameters(dtype), **options).step
    return step
