"""A step on one rank of many."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from schuss import _engine
from schuss._distributed import agreement, buckets
from schuss._distributed.collectives import largest
from schuss._distributed.dtensors import local_tensor
from schuss._distributed.owners import owned_state
from schuss._distributed.rank_plan import LocalShard, PlacedParameter, RankPlan
from schuss._distributed.reduction import Means, by_sharers, cut_first, mean_gradients
from schuss._distributed.sent_gradients import FreedGradientTensor
from schuss._rules.user_matrix import function_of
from schuss._step.driver import Group, Placement, Shard, StandIn, StepDriver, check_plain

if TYPE_CHECKING:
    from schuss._step.optimizer import Optimizer


def _fields(local_shard: LocalShard) -> Shard:
    return local_shard.whole, local_shard.offset, local_shard.even_columns


def _placement(placed: PlacedParameter) -> Placement:
    param, own = placed.param, placed.local_shard
    in_place = own is not None and isinstance(param, DTensor) and local_tensor(param).shape == own.shape
    shard, placements = _fields(own) if own else None, own.placements if own and in_place else None
    return Placement(shard, placed.sharded_over, placed.counted, placed.courier, placed.owner, placements)


class ShardedStandIn(StandIn):
    """This rank's part of a DTensor, or its share of a plain tensor. Either way the state is DTensors."""

    def __init__(
        self,
        driver: StepDriver,
        placed: PlacedParameter,
        local_shard: LocalShard,
        grad: Tensor | None,
        group: Group,
    ) -> None:
        self.local_shard = local_shard
        self.shard = _fields(local_shard)
        super().__init__(driver, placed.param, grad, group)
        self.writes_back |= placed.sharers is not None

    def part(self, tensor: Tensor) -> Tensor:
        tensor = local_tensor(tensor).detach()
        return tensor if tensor.shape == self.local_shard.shape else self.local_shard.cut(tensor)

    def allocate(self, spec: _engine.StateSpec) -> Tensor:
        zeros = super().allocate(spec)
        return (
            self.local_shard.wrap(zeros) if spec.extent in ("element", "block") and not spec.owned else zeros
        )

    def unwrap(self, entry: Tensor) -> Tensor:
        return local_tensor(entry)


def _placed_like(grad: Tensor, param: Tensor) -> Tensor:
    """The local values of a gradient. That of a replicated parameter can be a summand of them."""
    if not isinstance(grad, DTensor) or not isinstance(param, DTensor):
        return grad
    if grad.placements != param.placements:
        grad = grad.detach().redistribute(param.device_mesh, param.placements)  # type: ignore[attr-defined]
    values: Any = local_tensor(grad)
    return values.wait() if hasattr(values, "wait") else values  # type: ignore[no-any-return]


class ShardedDriver(StepDriver):
    def __init__(self, optimizer: "Optimizer", plan: RankPlan) -> None:
        super().__init__(optimizer)
        self.plan, self.axes, self.norm_group = plan, plan.axes, plan.norm_group
        self.placements = [_placement(placed) for placed in plan.parameters.values()]
        called = [function_of(group, self.rule) is not None for group in self.groups]
        spans = {axis for placed in plan.parameters.values() if called[placed.group] for axis in placed.spans}
        self.function_axes = [axis for axis in plan.spans if axis in spans]
        self._means: Means = {}

    def step(self, engine: _engine.Engine, **inputs: Any) -> list[Tensor]:
        self._agree()
        try:
            if inputs.get("needs_grad", True) and any(group.get("reduce_grads") for group in self.groups):
                self._means = self._mean_gradients()
            return super().step(engine, **inputs)
        finally:
            self._means = {}

    def _mean_gradients(self) -> Means:
        reduced = [p for p in self.plan.parameters.values() if self.groups[p.group].get("reduce_grads")]
        early = self._optimizer._reduce_in_backward.means()
        means = {id(p.param): early[id(p.param)] for p in reduced if id(p.param) in early}
        return means | mean_gradients([p for p in reduced if id(p.param) not in early], self.groups)

    def _agree(self) -> None:
        if not self.plan.agreed:
            agreement.check(self.plan, self.groups, self.rule, self.plan.everyone)
            self.plan.agreed = True
            self._drop_what_others_own()

    def only_zeros(self, grads: Sequence[Tensor]) -> bool:
        self._agree()
        was_sent = any(isinstance(grad, FreedGradientTensor) for grad in grads)
        nonzero = was_sent or (bool(grads) and not super().only_zeros([local_tensor(grad) for grad in grads]))
        own = torch.tensor([bool(grads), nonzero], dtype=torch.float32, device="cpu")
        return largest(own, self.plan.everyone).tolist() == [1, 0]

    def stand_in(self, param: Tensor, grad: Tensor | None, group: Group, name: str) -> StandIn:
        placed = self.plan.parameters[id(param)]
        if placed.local_shard is None:
            stand_in = super().stand_in(param, grad, group, name)
        else:
            check_plain(local_tensor(param), name)
            if grad is not None:
                grad = _placed_like(grad, param)
                check_plain(grad, f"the gradient of {name}")
            stand_in = self._sharded_stand_in(param, group)(self, placed, placed.local_shard, grad, group)
        stand_in.is_owner = placed.is_owner
        return stand_in

    def _sharded_stand_in(self, param: Tensor, group: Group) -> type[ShardedStandIn]:
        return ShardedStandIn

    def localize(
        self, number: int, param: Tensor, grad: Tensor | None, group: Group, name: str
    ) -> StandIn | None:
        return super().localize(number, param, self._means.get(id(param), grad), group, name)

    def _takes_part_without_gradient(self, param: Tensor) -> bool:
        """Another rank may have a gradient, and will wait for this one's sums."""
        return param in self.state or (
            param.requires_grad and self.plan.parameters[id(param)].sharded_over != 0
        )

    def adopt(self, param: Tensor, name: str, device: torch.device | None = None) -> Any:
        entry = self.state[param][name]
        if name == "step" or not isinstance(entry, DTensor):
            return super().adopt(param, name, device)
        entry._local_tensor = entry._local_tensor.contiguous()
        return entry._local_tensor

    def with_owned(self, param: Tensor, entries: dict[str, Any]) -> dict[str, Any]:
        placed = self.plan.parameters[id(param)]
        if placed.courier is None or not (keys := self._owned(placed)):
            return entries
        owned = {key: entry for key, entry in entries.items() if key in keys}
        return {**entries, **placed.courier.announce(placed.owner, owned)}

    def _write_back(self, stand_ins: list[StandIn]) -> None:
        super()._write_back(stand_ins)
        parameters = (self.plan.parameters[id(stand_in.param)] for stand_in in stand_ins)
        for sharers, found in by_sharers(placed for placed in parameters if placed.sharded_over):
            buckets.gather([cut_first(placed.param, placed) for placed in found], sharers)

    def _owned(self, placed: PlacedParameter) -> set[str]:
        return owned_state(placed.param, self.groups[placed.group], self.rule)

    def _drop_what_others_own(self) -> None:
        """Left from before the matrix had an owner, it would grow stale and could end up in a checkpoint."""
        for placed in self.plan.parameters.values():
            if not placed.is_owner and (entries := self.state.get(placed.param)):
                for key in self._owned(placed):
                    entries.pop(key, None)
