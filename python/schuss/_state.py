"""Loads one parameter's state."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from schuss import _engine
from schuss._local import Group, Local

# What the engine starts afresh without harm, where a checkpoint lacks it.
_OPTIONAL = ("weight_remainder", "master_weight", "grad_norm_exp_avg")


class Load:
    """Checks saved entries when it is made, and changes nothing before `install`."""

    def __init__(self, local: Local, saved: Mapping[str, Any], saved_group: Group, name: str) -> None:
        if not isinstance(saved, Mapping):
            raise ValueError(f"the saved state of {name} is no dictionary. Pass a whole state dict.")
        self.local, self._name = local, name
        self._specs = local.specs()
        self._entries = {key: value for key, value in saved.items() if value is not None}
        self.step = self._read_step(saved_group)
        self._entries["step"] = torch.tensor(float(self.step), device="cpu")
        for spec in self._specs:
            self._check(spec)

    def _read_step(self, saved_group: Group) -> int:
        """Some references count per group, and SGD's not at all: there, any state means one step."""
        step = self._entries.get(
            "step", saved_group.get("step", saved_group.get("k", min(1, len(self._entries))))
        )
        if isinstance(step, Tensor) and step.numel() == 1:
            step = step.item()
        if not isinstance(step, int | float) or not 0 <= step < 2**53:
            raise ValueError(f"the saved 'step' of {self._name} is {step!r}. It must be a count.")
        return int(step)

    def _check(self, spec: _engine.StateSpec) -> None:
        entry = self._entries.get(spec.name)
        if entry is None:
            if spec.name in _OPTIONAL or self._entries.keys() <= {"step", *_OPTIONAL}:
                return
            raise ValueError(
                f"the saved state of {self._name} lacks '{spec.name}'. Load it into the rule that saved it."
            )
        shape = tuple(spec.shape)
        if (
            not isinstance(entry, Tensor)
            or entry.layout != torch.strided
            or entry.is_meta
            or entry.shape != shape
        ):
            found = f"of shape {tuple(entry.shape)}" if isinstance(entry, Tensor) else type(entry).__name__
            raise ValueError(
                f"the saved '{spec.name}' of {self._name} is {found}, but must be a dense tensor of shape {shape}. "
                "Check that the model and the order of its parameters are the same."
            )
        dtype = getattr(torch, spec.dtype)
        if entry.dtype == dtype or (entry.is_floating_point() and dtype.is_floating_point):
            return
        if spec.name != "weight_remainder":
            raise ValueError(
                f"the saved '{spec.name}' of {self._name} is {entry.dtype}, but must be {dtype}."
            )
        warnings.warn(
            f"schuss: the saved 'weight_remainder' of {self._name} was cast to {entry.dtype}, as torch's loader "
            "does, so its master weight starts again from the weight.",
            stacklevel=2,
        )
        del self._entries[spec.name]

    @torch.no_grad()
    def install(self) -> None:
        """Copies into the live tensors where they fit, so that the state is never held twice."""
        local = self.local
        old = local.host.state.pop(local.param, {})
        state = local.host.state[local.param] = dict(self._entries)
        for spec in self._specs:
            if spec.name not in state:
                continue
            target = old.pop(spec.name, None)
            if not self._fits(target, spec):
                target = local.allocate(spec)
            local.unwrap(target).copy_(state[spec.name])
            state[spec.name] = target

    def _fits(self, entry: Any, spec: _engine.StateSpec) -> bool:
        if not isinstance(entry, Tensor):
            return False
        tensor = self.local.unwrap(entry)
        wanted = (tuple(spec.shape), getattr(torch, spec.dtype), self.local.weight.device)
        return (tensor.shape, tensor.dtype, tensor.device) == wanted and tensor.is_contiguous()
