"""The training loop, for any torch optimizer."""

import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from schuss._tools.machine import now

MAX_GRAD_NORM = 1.0
_HESSIAN_EVERY = 10


@dataclass
class History:
    """The lists have one entry per step. Times leave out evaluation."""

    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    optimizer_seconds: list[float] = field(default_factory=list)
    held_out: dict[int, float] = field(default_factory=dict)  # by the number of steps taken
    state_bytes: int = 0

    @property
    def final_loss(self) -> float:
        """The mean over the last twentieth of the run, since one batch is noisy."""
        return statistics.fmean(self.losses[-max(1, len(self.losses) // 20) :])

    @property
    def final_held_out(self) -> float:
        return self.held_out[len(self.losses)]


def torchs_adamw(model: nn.Module, **options: Any) -> Optimizer:
    """The fused one. It clips in a step hook, so that clipping counts towards the optimizer's time."""
    parameters = list(model.parameters())

    def clip(*_: object) -> None:
        nn.utils.clip_grad_norm_(parameters, MAX_GRAD_NORM, foreach=True)

    optimizer = torch.optim.AdamW(parameters, **options, fused=True)
    optimizer.register_step_pre_hook(clip)
    return optimizer


def scheduled(optimizer: Optimizer, steps: int) -> Optimizer:
    """Adds a linear warm-up and a cosine decay, through torch's own scheduler."""

    def factor(step: int) -> float:
        return min(1, 10 * (step + 1) / steps) * (0.55 + 0.45 * math.cos(math.pi * step / steps))

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    return optimizer


def state_bytes(optimizer: Optimizer) -> int:
    return sum(
        value.nbytes
        for state in optimizer.state.values()
        for value in state.values()
        if isinstance(value, Tensor)
    )


def loss_of(model: nn.Module, *inputs: object) -> Tensor:
    """Most CPUs multiply 16-bit matrices slowly, so there only the weights and their gradients are narrow."""
    weights = {name: p if p.is_cuda else p.float() for name, p in model.named_parameters()}
    loss: Tensor = torch.func.functional_call(model, weights, inputs)
    return loss


def evaluate(model: nn.Module, optimizer: Optimizer, windows: Tensor) -> float:
    """The loss at the weights that would be shipped: a schedule-free optimizer swaps those in."""
    getattr(optimizer, "eval", lambda: None)()
    with torch.no_grad():
        loss = float(loss_of(model, windows))
    getattr(optimizer, "train", lambda: None)()
    return loss


def train(
    model: nn.Module,
    optimizer: Optimizer,
    batches: Iterable[Tensor],
    steps: int,
    *,
    held_out: Tensor | None = None,
    evaluations: int = 1,
    after_step: Callable[[float], object] = lambda loss: None,
) -> History:
    """Trains on the model's device, and evaluates on `held_out` at even intervals, last at the end."""
    device = next(model.parameters()).device
    evaluate_at = {steps * (i + 1) // evaluations for i in range(evaluations)}
    scale = getattr(optimizer, "scale", lambda loss: loss)
    sampler = torch.Generator(device).manual_seed(0)

    history = History()
    getattr(optimizer, "train", lambda: None)()
    for step, batch in enumerate(islice(batches, steps), start=1):
        start = now(device)
        loss = loss_of(model, batch.to(device))
        scale(loss).backward()
        before_update = now(device)
        optimizer.step()
        history.optimizer_seconds.append(now(device) - before_update)
        optimizer.zero_grad()
        if step % _HESSIAN_EVERY == 1 and any("hessian" in state for state in optimizer.state.values()):
            scale(loss_of(model, batch.to(device), sampler)).backward()
            optimizer.update_hessian()  # type: ignore[attr-defined]
            optimizer.zero_grad()
        history.losses.append(loss.item())
        history.seconds.append(now(device) - start)
        if held_out is not None and step in evaluate_at:
            history.held_out[step] = evaluate(model, optimizer, held_out.to(device))
        after_step(history.losses[-1])
    history.state_bytes = state_bytes(optimizer)
    return history
