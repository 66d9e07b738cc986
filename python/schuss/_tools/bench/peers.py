"""AdamW and Lion as people run them without schuss."""

import os
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, get_total_norm

from schuss._tools.bench.meters import Step
from schuss._tools.bench.workloads import Workload, gradients

ADAMW: dict[str, Any] = {"lr": 1e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
LION: dict[str, Any] = {"lr": 1e-5, "betas": (0.9, 0.99), "weight_decay": 0.1}
# Torch's clipping rewrites the gradients. Their norm then stays here, so they never decay into denormals.
MAX_GRAD_NORM = 1.0


def clip_factor(norm: Tensor) -> Tensor:
    return (MAX_GRAD_NORM / (norm + 1e-6)).clamp(max=1)


def fused_adamw(parameters: list[Tensor]) -> torch.optim.AdamW:
    return torch.optim.AdamW(parameters, **ADAMW, fused=True)


def clipped(parameters: list[Tensor], optimizer: torch.optim.Optimizer) -> Step:
    def step() -> None:
        clip_grad_norm_(parameters, MAX_GRAD_NORM, foreach=True)
        optimizer.step()

    return step


def clipped_fused(parameters: list[Tensor]) -> Step:
    return clipped(parameters, fused_adamw(parameters))


def clipped_zero_redundancy(parameters: list[Tensor], *, views: bool) -> Step:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(
        parameters, torch.optim.AdamW, parameters_as_bucket_view=views, **ADAMW, fused=True
    )
    return clipped(parameters, optimizer)


def fused(workload: Workload) -> Step:
    return fused_adamw(workload.parameters()).step


def clip_and_fused(workload: Workload) -> Step:
    return clipped_fused(workload.parameters())


def folded_norm(workload: Workload) -> Step:
    """Clips inside the fused kernel, by the attribute through which GradScaler unscales."""
    parameters = workload.parameters()
    optimizer: Any = fused_adamw(parameters)

    def step() -> None:
        optimizer.grad_scale = 1 / clip_factor(get_total_norm(gradients(parameters), foreach=True))
        optimizer.step()

    return step


def master_weights(workload: Workload) -> Step:
    """Mixed precision in Megatron's way."""
    weights, masters = workload.parameters(torch.bfloat16), workload.parameters()
    update = clipped_fused(masters)

    @torch.no_grad()
    def step() -> None:
        torch._foreach_copy_(gradients(masters), gradients(weights))
        update()
        torch._foreach_copy_(weights, masters)

    return step


def reductions(tensor: Tensor) -> list[Tensor]:
    """Norm, least and greatest magnitude, and sum, with the operations that OLMo uses."""
    magnitude = tensor.abs()
    return [torch.linalg.vector_norm(tensor), magnitude.min(), magnitude.max(), tensor.sum()]


def reductions_and_fused(workload: Workload) -> Step:
    """Like OLMo, it clips by the norms that it has taken anyway."""
    parameters = workload.parameters()
    optimizer, grads = fused_adamw(parameters), gradients(parameters)

    @torch.no_grad()
    def step() -> object:
        moments = [state[name] for state in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
        values = [value for tensor in (*grads, *parameters, *moments) for value in reductions(tensor)]
        metrics = torch.stack(values).view(-1, 4)
        nonzero = torch.stack([grad.count_nonzero() for grad in grads]).sum()
        torch._foreach_mul_(grads, clip_factor(metrics[: len(grads), 0].norm()))
        optimizer.step()
        return metrics.tolist(), nonzero.item()

    return step


def lion_formula(weight: Tensor, grad: Tensor, exp_avg: Tensor) -> None:
    beta1, beta2 = LION["betas"]
    weight.mul_(1 - LION["lr"] * LION["weight_decay"])
    weight.add_((exp_avg * beta1).add_(grad, alpha=1 - beta1).sign_(), alpha=-LION["lr"])
    exp_avg.mul_(beta2).add_(grad, alpha=1 - beta2)


def eager_lion(workload: Workload) -> Step:
    tensors = [(p.detach(), p.grad, torch.zeros_like(p)) for p in workload.parameters() if p.grad is not None]

    def step() -> None:
        for weight, grad, exp_avg in tensors:
            lion_formula(weight, grad, exp_avg)

    return step


def deepspeed(workload: Workload) -> Step:
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # or it wants a CUDA toolkit wherever there is a GPU
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    parameters = workload.parameters()
    return clipped(parameters, DeepSpeedCPUAdam(parameters, **ADAMW))
