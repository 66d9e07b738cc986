"""A parameter's master weight and its moving average, for the user to read, write or evaluate with."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from schuss import _engine
from schuss._checkpoint.formats import MASTERS
from schuss._distributed.dtensors import is_dtensor, local_tensor
from schuss._step import groups as _groups
from schuss._step import matrix_functions
from schuss._step.driver import Group, StandIn
from schuss._step.master_codec import MasterCodec

if TYPE_CHECKING:
    from schuss._step.optimizer import Optimizer


def _local(tensor: Tensor) -> Tensor:
    """All that this rank holds: a DTensor's shard, and any other tensor whole, also under `shard`."""
    return local_tensor(tensor).detach()


class _Parameter:
    """One of an optimizer's parameters. Its state covers a *part* of it, which in one process is all."""

    def __init__(self, optimizer: Optimizer, param: Tensor, group: Group, name: str) -> None:
        self.param, self.name = param, name
        self.stand_in: StandIn = optimizer._driver().stand_in(param, None, group, name)
        # FSDP1's parameter is this rank's part already.
        self.shard: Any = None if _groups.is_flattened(param) else getattr(self.stand_in, "local_shard", None)
        self.is_dtensor = is_dtensor(param)
        self.master_spec = next((spec for spec in self.stand_in.specs() if spec.name in MASTERS), None)
        self.master_format: str = group.get("master") or "auto"

    def entry(self, key: str) -> Tensor | None:
        entry = self.stand_in.driver.state.get(self.param, {}).get(key)
        return None if entry is None else self.stand_in.unwrap(entry)

    def master(self) -> Tensor | None:
        """What is kept beside the weight, in the format that the next step would find it in."""
        if self.master_spec is None or (entry := self.entry(self.master_spec.name)) is None:
            return None
        if entry.dtype != getattr(torch, self.master_spec.dtype):
            self.stand_in.convert(self.master_spec.name, self.name)
        return self.entry(self.master_spec.name)

    def average(self) -> Tensor | None:
        started = self.entry("ema_started")
        return self.entry("ema_params") if started is not None and started else None

    def part_of(self, local: Tensor) -> Tensor:
        return local if self.shard is None or self.is_dtensor else self.stand_in.part(local)

    def like_parameter(self, part: Tensor) -> Tensor:
        """An fp32 copy with the parameter's shape, device, strides and placements."""
        device = self.param.device
        if self.is_dtensor:
            copy: Tensor = self.shard.wrap(
                part.to(device, torch.float32, copy=True).reshape(self.shard.shape)
            )
            return copy
        if self.shard is not None:
            part = self.shard.wrap(part.to(device).contiguous()).full_tensor()
        if _engine.is_plain(self.param):
            return torch.empty_like(self.param.detach(), dtype=torch.float32).copy_(part)
        return part.to(device, torch.float32, copy=True)

    def local_values(self, value: Tensor) -> Tensor:
        """From a whole tensor or a DTensor, fp32 values for all that this rank holds of the parameter."""
        if not isinstance(value, Tensor) or not value.is_floating_point() or value.shape != self.param.shape:
            is_tensor = isinstance(value, Tensor)
            found = f"{value.dtype} of shape {tuple(value.shape)}" if is_tensor else type(value).__name__
            raise ValueError(
                f"the value for {self.name} is {found}. Pass a floating-point tensor of shape "
                f"{tuple(self.param.shape)}."
            )
        given: Any = value.detach()
        if is_dtensor(given) and self.is_dtensor:
            given = given.redistribute(self.shard.mesh, self.shard.placements).to_local()
        elif is_dtensor(given):
            given = given.full_tensor()
        elif self.is_dtensor:
            self.shard.check_whole_is_defined(self.name)
            given = self.shard.cut(given)
        local = _local(self.param)
        return torch.empty(local.shape, dtype=torch.float32, device=local.device).copy_(given.view_as(local))


def _find(optimizer: Optimizer, param: Tensor) -> _Parameter:
    for member in _groups.members(optimizer.param_groups, lambda other, _: other is param):
        return _Parameter(optimizer, *member)
    raise ValueError(
        "the tensor is not one of the optimizer's parameters. Pass one that is in its param_groups, and not "
        "a view, a copy or what FSDP has gathered."
    )


def create_all_state(optimizer: Optimizer) -> None:
    """torch.distributed.checkpoint takes an optimizer with any state to have all of it, and loads no more."""
    driver = optimizer._driver()
    trainable = _groups.members(optimizer.param_groups, lambda p, _: p.requires_grad and not is_lazy(p))
    for param, group, name in trainable:
        stand_in = driver.stand_in(param, None, group, name)
        specs = (spec for spec in stand_in.specs() if stand_in.is_owner or not spec.owned)
        optimizer.state[param].update({spec.name: stand_in.allocate(spec) for spec in specs})
    matrix_functions.allocate(driver)


def note_writes(params: list[Tensor]) -> None:
    """Makes autograd, autocast and FSDP let go of what they have derived from the former weights."""
    torch.autograd.graph.increment_version(params)
    torch.clear_autocast_cache()
    if flattened := list(filter(_groups.is_flattened, params)):
        from schuss._distributed import fsdp1

        fsdp1.reshard(flattened)
    if any(is_dtensor(param) for param in params):
        from torch.distributed._composable_state import _module_state_mapping
        from torch.distributed.fsdp import FSDPModule

        # After a forward pass without a backward pass, the root module still holds its gathered weights.
        for module in list(_module_state_mapping):
            if isinstance(module, FSDPModule):
                module.reshard()


class Weights:
    """The work behind the optimizer's methods of the same names."""

    def __init__(self) -> None:
        self._codec = MasterCodec()
        self._trained: dict[Tensor, Tensor] | None = None  # on the CPU, while the model holds the averages

    def refuse_while_averaged(self, action: str) -> None:
        if self._trained is not None:
            raise RuntimeError(
                f"the optimizer cannot {action} inside `with averaged_weights():`, where the model holds the "
                "averages and not the weights that it trains. Do that outside the block."
            )

    def master_weight(self, optimizer: Optimizer, param: Tensor) -> Tensor:
        found = _find(optimizer, param)
        return found.like_parameter(self._master_part(found))

    def _master_part(self, found: _Parameter) -> Tensor:
        trained = (self._trained or {}).get(found.param)
        weight = found.stand_in.values() if trained is None else found.part_of(trained).to(found.param.device)
        if found.master_spec is None or (entry := found.master()) is None:
            return weight
        return self._codec.decode(weight, found.master_spec.name, entry, found.master_format)

    @torch.no_grad()
    def set_master_weight(self, optimizer: Optimizer, param: Tensor, value: Tensor) -> None:
        self.refuse_while_averaged("set a master weight")
        found = _find(optimizer, param)
        weight, spec = found.local_values(value), found.master_spec
        with _engine.Uninterrupted():
            if spec is not None:
                weight, entry = self._codec.encode(weight, param.dtype, spec.name, found.master_format)
                if not optimizer.state:
                    create_all_state(optimizer)
                if getattr(found.entry(spec.name), "dtype", None) != entry.dtype:
                    optimizer.state[param][spec.name] = found.stand_in.allocate(spec)
                found.stand_in.unwrap(optimizer.state[param][spec.name]).copy_(found.part_of(entry))
                optimizer._consolidated = None
            _local(param).copy_(weight)
            note_writes([param])

    def averaged_weight(self, optimizer: Optimizer, param: Tensor) -> Tensor:
        found = _find(optimizer, param)
        if found.stand_in.group.get("ema_decay") is None:
            raise ValueError(f"{found.name} has no average. Give its group an 'ema_decay', such as 0.999.")
        average = found.average()
        return found.like_parameter(self._master_part(found) if average is None else average)

    @contextmanager
    def averaged_weights(self, optimizer: Optimizer) -> Iterator[None]:
        if self._trained is not None:  # An outer block has done it.
            yield
            return
        if all(group.get("ema_decay") is None for group in optimizer.param_groups):
            raise ValueError("the optimizer keeps no average. Give it an 'ema_decay', such as 0.999.")
        if optimizer._in_backward.updated:
            raise RuntimeError("'in_backward' has begun a step. Call step() before averaged_weights().")
        members = _groups.members(
            optimizer.param_groups,
            lambda p, group: group.get("ema_decay") is not None and p in optimizer.state,
        )
        # All are copied before any is written, since parameters may share memory.
        trained = {param: _local(param).to("cpu", copy=True) for param, _, _ in members}
        try:
            with _engine.Uninterrupted():
                self._trained = trained
                for member in members:
                    found = _Parameter(optimizer, *member)
                    if (average := found.average()) is not None:
                        local = _local(found.param)
                        local.copy_(_local(found.like_parameter(average)).view_as(local))
                note_writes(list(trained))
            yield
        finally:
            with _engine.Uninterrupted():
                self._trained = None
                for param, weight in trained.items():
                    _local(param).copy_(weight)
                note_writes(list(trained))
