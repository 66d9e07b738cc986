"""What the modifiers need from the front end before a step. Their formulas are in src/modifiers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from schuss._checkpoint.options import as_data, peak_rate
from schuss._distributed.collectives import largest
from schuss._distributed.dtensors import is_dtensor, local_tensor
from schuss._step import graphs
from schuss._step import groups as _groups
from schuss._step.driver import Group

if TYPE_CHECKING:
    from schuss._step.optimizer import Optimizer


def record_peak_rate(group: Group) -> None:
    """Gives `corrected_weight_decay` its divisor, before a scheduler moves the learning rate."""
    if group.get("corrected_weight_decay") and group.get("max_lr_snapshot") is None:
        peak = as_data(peak_rate(group))
        if isinstance(peak, int | float) and peak > 0:  # The engine refuses the rest, or picks the rate.
            group["max_lr_snapshot"] = float(peak)


class ModifierChecks:
    """It lasts until the next load."""

    def __init__(self) -> None:
        self._have_radius: set[int] = set()  # by `id`

    def before_step(self, optimizer: Optimizer) -> None:
        groups = optimizer.param_groups
        for group in groups:
            record_peak_rate(group)  # for an option that was switched on after the group was added
        if any(group.get("hyperball") for group in groups) and not graphs.is_capturing():
            for param, _, name in _groups.members(groups, self._is_new):
                if param.ndim >= 2 and param.numel() and not _has_radii(optimizer, param):
                    raise ValueError(
                        f"{name} {'holds' if param.ndim == 3 else 'is'} a matrix of zeros, which 'hyperball' "
                        "would keep at a norm of 0. Initialise it, or give it a group without 'hyperball'."
                    )
                self._have_radius.add(id(param))

    def _is_new(self, param: Tensor, group: Group) -> bool:
        if id(param) in self._have_radius or not group.get("hyperball") or is_lazy(param):
            return False
        return param.requires_grad or param.grad is not None


def _has_radii(optimizer: Optimizer, param: Tensor) -> bool:
    """Whether each of its matrices has a radius, or an element that is not zero on some rank."""
    local = local_tensor(param).detach()
    if local.is_meta or local.layout != torch.strided:  # The step says what is wrong with it.
        return True
    shard, axes = None, ()
    if is_dtensor(param):
        driver: Any = optimizer._driver()
        driver._agree()
        placed = driver.plan.parameters[id(param)]
        shard, axes = placed.local_shard, placed.spans
    found = torch.zeros(len(param) if param.ndim == 3 else 1, dtype=torch.float32, device="cpu")
    if local.numel():
        own = local.any(dim=(1, 2)) if param.ndim == 3 else local.any().reshape(1)
        first = shard.offset[0] if shard and param.ndim == 3 else 0
        found[first : first + len(own)] = own
    radii = optimizer.state.get(param, {}).get("hyperball_R")
    if isinstance(radii, Tensor) and radii.numel() == len(found):
        found += radii.flatten().ne(0).cpu()
    return bool(largest(found, axes).all())
