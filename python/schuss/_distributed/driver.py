"""A step on one rank of many."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from schuss import _engine
from schuss._distributed import agreement, buckets
from schuss._distributed.collectives import Axis, largest
from schuss._distributed.owners import owned_state
from schuss._distributed.rank_plan import LocalShard, PlacedParameter, RankPlan
from schuss._step.driver import Group, StandIn, State, StepDriver, check_plain


def local_tensor(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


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
        self.shard = (local_shard.whole, local_shard.offset, local_shard.even_columns)
        self.sharded_over = placed.sharded_over
        super().__init__(driver, placed.param, grad, group)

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


def _cut_first(tensor: Tensor, placed: PlacedParameter) -> Tensor:
    assert placed.local_shard is not None
    dim = placed.local_shard.cuts[0]
    return tensor.detach().movedim(dim, 0) if dim else tensor.detach()


def _by_sharers(parameters: Iterable[PlacedParameter]) -> Iterable[tuple[Axis, list[PlacedParameter]]]:
    """Those under ZeRO-1, in sets that can share buckets."""
    sets: dict[tuple[Axis, object], list[PlacedParameter]] = defaultdict(list)
    for placed in parameters:
        if placed.sharers is not None:
            sets[placed.sharers, placed.seen].append(placed)
    return ((sharers, found) for (sharers, _), found in sets.items())


class ShardedDriver(StepDriver):
    plain = False

    def __init__(self, state: State, rule: str, groups: list[Group], plan: RankPlan) -> None:
        super().__init__(state, rule)
        self.axes, self.norm_group = plan.axes, plan.norm_group
        self._groups, self._plan = groups, plan
        self._means: dict[int, Tensor | None] = {}

    def prepare(self, needs_grad: bool) -> None:
        if not self._plan.agreed:
            agreement.check(self._plan, self._groups, self.rule)
            self._plan.agreed = True
            self._drop_what_others_own()
        if needs_grad and any(group.get("reduce_grads") for group in self._groups):
            parameters = [
                m for m in self._plan.parameters.values() if self._groups[m.group].get("reduce_grads")
            ]
            self._means = dict.fromkeys(id(placed.param) for placed in parameters)
            for sharers, found in _by_sharers(m for m in parameters if m.param.requires_grad):
                self._reduce(found, sharers)

    def only_zeros(self, grads: Sequence[Tensor]) -> bool:
        self.prepare(needs_grad=False)
        nonzero = bool(grads) and not super().only_zeros([local_tensor(grad) for grad in grads])
        own = torch.tensor([bool(grads), nonzero], dtype=torch.float32)
        return largest(own, self._plan.everyone).tolist() == [1, 0]

    def stand_in(self, param: Tensor, grad: Tensor | None, group: Group, name: str) -> StandIn:
        placed = self._plan.parameters[id(param)]
        if placed.local_shard is None:
            stand_in = super().stand_in(param, grad, group, name)
        else:
            check_plain(local_tensor(param), name)
            if grad is not None:
                grad = _placed_like(grad, param)
                check_plain(grad, f"the gradient of {name}")
            stand_in = ShardedStandIn(self, placed, placed.local_shard, grad, group)
        stand_in.counted, stand_in.courier, stand_in.owner = placed.counted, placed.courier, placed.owner
        return stand_in

    def localize(self, param: Tensor, grad: Tensor | None, group: Group, name: str) -> StandIn | None:
        grad = self._means.get(id(param), grad)
        if grad is None and param.requires_grad and self._plan.parameters[id(param)].sharded_over:
            # Another rank may have a gradient, and will wait for this one's sums.
            self.stand_ins.append(self.stand_in(param, None, group, name))
            return self.stand_ins[-1]
        return super().localize(param, grad, group, name)

    def with_owned(self, param: Tensor, entries: dict[str, Any]) -> dict[str, Any]:
        placed = self._plan.parameters[id(param)]
        if placed.courier is None or not (keys := self._owned(placed)):
            return entries
        owned = {key: entry for key, entry in entries.items() if key in keys}
        return {**entries, **placed.courier.announce(placed.owner, owned)}

    def run(self, engine: _engine.Engine) -> None:
        super().run(engine)
        parameters = (self._plan.parameters[id(stand_in.param)] for stand_in in self.stand_ins)
        for sharers, found in _by_sharers(placed for placed in parameters if placed.sharded_over):
            buckets.gather([_cut_first(placed.param, placed) for placed in found], sharers)

    def _owned(self, placed: PlacedParameter) -> set[str]:
        return owned_state(placed.param, self._groups[placed.group], self.rule)

    def _drop_what_others_own(self) -> None:
        """Left from before the matrix had an owner, it would grow stale and could end up in a checkpoint."""
        for placed in self._plan.parameters.values():
            if not placed.is_owner and (entries := self.state.get(placed.param)):
                for key in self._owned(placed):
                    entries.pop(key, None)

    def _grad(self, placed: PlacedParameter) -> Tensor | None:
        main = (
            getattr(placed.param, "main_grad", None) if self._groups[placed.group].get("main_grad") else None
        )
        grad = placed.param.grad if main is None else main
        if grad is not None:
            check_plain(grad, f"the gradient of {placed.name}")
        return grad

    def _reduce(self, parameters: list[PlacedParameter], sharers: Axis) -> None:
        """Averages gradients over the ranks. A missing one counts as zeros, unless all ranks lack it."""
        grads = [self._grad(placed) for placed in parameters]
        has = torch.tensor([grad is not None for grad in grads], dtype=torch.int32, device="cpu")
        anywhere = has.to(parameters[0].param.device, non_blocking=True, copy=True)
        dist.all_reduce(anywhere, group=sharers.group)
        # Reading the answer would wait for the GPU, and a rank that has every gradient knows it.
        present = (has if has.all() else anywhere).tolist()

        wholes, means = [], []
        for placed, grad, count in zip(parameters, grads, present, strict=True):
            param = placed.param
            if not count or placed.local_shard is None:
                continue
            whole = param.new_zeros(()).expand(param.shape) if grad is None else grad
            mean = self._means[id(param)] = param.new_empty(placed.local_shard.shape, dtype=torch.float32)
            if placed.sharded_over:
                wholes.append(_cut_first(whole, placed))
                means.append(_cut_first(mean, placed))
            else:
                mean.copy_(sharers.gathered(whole.detach().float().reshape(1)).mean())
        buckets.reduce_scatter(wholes, means, sharers)
