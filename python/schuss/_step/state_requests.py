"""torch.distributed.checkpoint asks an optimizer to create its state by a step with a learning rate of 0 and
gradients of zero, and then calls `zero_grad`. Such a step must move no count, schedule or weight."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from schuss._checkpoint import state_dicts
from schuss._step import graphs

if TYPE_CHECKING:
    from schuss._step.optimizer import Optimizer


def is_request(optimizer: Optimizer) -> bool:
    groups = optimizer.param_groups
    if optimizer.state or graphs.is_capturing() or not all(group["lr"] == 0 for group in groups):
        return False
    optimizer._reduce_in_backward.join(optimizer)
    grads = [p.grad for group in groups for p in group["params"] if p.grad is not None]
    return optimizer._driver().only_zeros(grads)


def answer(optimizer: Optimizer) -> None:
    optimizer._driver().allocate(optimizer._engine)
    optimizer._was_asked_for_state = True
    # torch reads only those keys of a flattened state dict that the live groups have.
    state_dicts.write_progress(optimizer._engine, optimizer.param_groups)


def answer_for_unfrozen(optimizer: Optimizer) -> bool:
    """For `zero_grad`, since torch fails if the step itself adds a group. True if it has left gradients."""
    if not optimizer._was_asked_for_state:
        return False
    optimizer._was_asked_for_state = False
    unfrozen = optimizer._admit_unfrozen()
    for param in unfrozen:
        param.grad = torch.zeros_like(param, dtype=param.grad_dtype)
    if unfrozen:
        optimizer._driver().allocate(optimizer._engine)
    return bool(unfrozen)
