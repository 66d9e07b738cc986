"""The same steps through torch.compile.

They keep the model in one flat buffer. That is the compiler's best case, with one kernel and no cost per
tensor, and it compiles in seconds where a list of tensors takes minutes.
"""

import math
from collections.abc import Callable
from itertools import count
from typing import Any

import torch
from torch import Tensor

from schuss._tools.bench import peers
from schuss._tools.bench.meters import Step
from schuss._tools.bench.workloads import Workload


def compiled(function: Callable[..., Any], *, dynamic: bool = False) -> Callable[..., Any]:
    torch.compiler.reset()  # earlier rows would count towards the limit on recompilations
    kernel: Callable[..., Any] = torch.compile(function, fullgraph=True, dynamic=dynamic)
    return kernel


class FlatAdamW:
    def __init__(self, workload: Workload, dtype: torch.dtype = torch.float32, *, clip: bool = False) -> None:
        self.weight, self.grad = workload.flat(dtype)
        self.master = self.weight.float()  # the weight itself, in fp32
        self.exp_avg, self.exp_avg_sq = torch.zeros_like(self.master), torch.zeros_like(self.master)
        self._clip = clip
        self._steps = count(1)
        self._kernel = compiled(self._update)

    def __call__(self, norm: Tensor | None = None) -> None:
        step = next(self._steps)
        debias = [1 / (1 - beta**step) for beta in peers.ADAMW["betas"]]
        self._kernel(torch.tensor(debias, device=self.grad.device), norm)

    def _update(self, debias: Tensor, norm: Tensor | None) -> None:
        lr, (beta1, beta2) = peers.ADAMW["lr"], peers.ADAMW["betas"]
        grad = self.grad.float()
        if self._clip:
            grad = grad * peers.clip_factor(grad.norm() if norm is None else norm)
        self.exp_avg.lerp_(grad, 1 - beta1)
        self.exp_avg_sq.lerp_(grad * grad, 1 - beta2)
        direction = debias[0] * self.exp_avg / ((debias[1] * self.exp_avg_sq).sqrt() + peers.ADAMW["eps"])
        self.master.mul_(1 - lr * peers.ADAMW["weight_decay"]).sub_(direction, alpha=lr)
        if self.weight.dtype != torch.float32:
            self.weight.copy_(self.master)


def adamw_with_metrics(workload: Workload) -> Step:
    """Metrics are per tensor, so a second kernel, for any size, runs over slices of the buffers."""

    def measure(*tensors: Tensor) -> tuple[Tensor, Tensor]:
        values = [value for tensor in tensors for value in peers.reductions(tensor)]
        return torch.stack(values), tensors[0].count_nonzero()

    update, kernel = FlatAdamW(workload, clip=True), compiled(measure, dynamic=True)
    sizes = list(map(math.prod, workload.shapes.values()))
    buffers = (update.grad, update.weight, update.exp_avg, update.exp_avg_sq)
    slices = list(zip(*([piece.detach() for piece in flat.split(sizes)] for flat in buffers), strict=True))

    def step() -> object:
        metrics, nonzero = map(torch.stack, zip(*(kernel(*tensors) for tensors in slices), strict=True))
        update(metrics[:, 0].norm())
        return metrics.tolist(), nonzero.sum().item()

    return step


def lion(workload: Workload) -> Step:
    weight, grad = workload.flat()
    exp_avg, kernel = torch.zeros_like(weight), compiled(peers.lion_formula)
    return lambda: kernel(weight, grad, exp_avg)
