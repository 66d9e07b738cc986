"""What schuss.olmo_core and schuss.torchtitan have in common."""

from typing import NamedTuple

import torch
from torch import Tensor

from schuss._step.optimizer import Optimizer


def check_options(optimizer: Optimizer, host: str) -> None:
    """Refuses what needs a call that the host's loop does not make."""
    needs = {
        "loss_scale": "scale the loss",
        "in_backward": "say which micro-batch is the last",
    }
    for group in optimizer.param_groups:
        for key, need in needs.items():
            if group.get(key):
                raise ValueError(f"{host} does not {need}, so '{key}' cannot work there. Leave it out.")
        if "train_mode" in group:
            raise ValueError(
                f"{host} would evaluate and save Schedule-Free's weights without switching them to their "
                "average. Choose another rule."
            )
        if group["lr"] is None:
            raise ValueError(f"{host} schedules the learning rate, so the recipe needs an 'lr'.")


class LastStep(NamedTuple):
    grad_norm: Tensor | None  # before clipping, if an option needed it
    skipped: Tensor
    has_metrics: bool  # of each tensor


def last_step(optimizer: Optimizer) -> LastStep:
    """As float32 tensors on the device. Unlike `metrics`, it does not wait, nor undo a loss scale."""
    squares, skip, has_metrics = optimizer._engine.report()
    norm = None if squares is None else squares.sqrt().float()
    return LastStep(norm, skip.ne(0).to(torch.float32), has_metrics)
