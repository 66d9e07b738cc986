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
        self, host: StepDriver, member: PlacedParameter, place: LocalShard, grad: Tensor | None, group: Group
    ) -> None:
        self.place = place
        self.shard = (place.whole, place.offset, place.even_columns)
        self.sharded_over = member.sharded_over
        super().__init__(host, member.param, grad, group)

    def part(self, tensor: Tensor) -> Tensor:
        tensor = local_tensor(tensor).detach()
        return tensor if tensor.shape == self.place.shape else self.place.cut(tensor)

    def allocate(self, spec: _engine.StateSpec) -> Tensor:
        zeros = super().allocate(spec)
        return self.place.wrap(zeros) if spec.extent in ("element", "block") and not spec.owned else zeros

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


def _cut_first(tensor: Tensor, member: PlacedParameter) -> Tensor:
    assert member.place is not None
    dim = member.place.cuts[0]
    return tensor.detach().movedim(dim, 0) if dim else tensor.detach()


def _by_sharers(members: Iterable[PlacedParameter]) -> Iterable[tuple[Axis, list[PlacedParameter]]]:
    """Those under ZeRO-1, in sets that can share buckets."""
    sets: dict[tuple[Axis, object], list[PlacedParameter]] = defaultdict(list)
    for member in members:
        if member.sharers is not None:
            sets[member.sharers, member.seen].append(member)
    return ((sharers, found) for (sharers, _), found in sets.items())


class ShardedDriver(StepDriver):
    plain = False

    def __init__(self, state: State, rule: str, groups: list[Group], layout: RankPlan) -> None:
        super().__init__(state, rule)
        self.axes, self.norm_group = layout.axes, layout.norm_group
        self._groups, self._layout = groups, layout
        self._means: dict[int, Tensor | None] = {}

    def prepare(self, needs_grad: bool) -> None:
        if not self._layout.agreed:
            agreement.check(self._layout, self._groups, self.rule)
            self._layout.agreed = True
            self._drop_what_others_own()
        if needs_grad and any(group.get("reduce_grads") for group in self._groups):
            members = [m for m in self._layout.members.values() if self._groups[m.group].get("reduce_grads")]
            self._means = dict.fromkeys(id(member.param) for member in members)
            for sharers, found in _by_sharers(m for m in members if m.param.requires_grad):
                self._reduce(found, sharers)

    def only_zeros(self, grads: Sequence[Tensor]) -> bool:
        self.prepare(needs_grad=False)
        nonzero = bool(grads) and not super().only_zeros([local_tensor(grad) for grad in grads])
        own = torch.tensor([bool(grads), nonzero], dtype=torch.float32)
        return largest(own, self._layout.everyone).tolist() == [1, 0]

    def local(self, param: Tensor, grad: Tensor | None, group: Group, name: str) -> StandIn:
        member = self._layout.members[id(param)]
        if member.place is None:
            local = super().local(param, grad, group, name)
        else:
            check_plain(local_tensor(param), name)
            if grad is not None:
                grad = _placed_like(grad, param)
                check_plain(grad, f"the gradient of {name}")
            local = ShardedStandIn(self, member, member.place, grad, group)
        local.counted, local.courier, local.owner = member.counted, member.courier, member.owner
        return local

    def localize(self, param: Tensor, grad: Tensor | None, group: Group, name: str) -> StandIn | None:
        grad = self._means.get(id(param), grad)
        if grad is None and param.requires_grad and self._layout.members[id(param)].sharded_over:
            # Another rank may have a gradient, and will wait for this one's sums.
            self.locals.append(self.local(param, None, group, name))
            return self.locals[-1]
        return super().localize(param, grad, group, name)

    def with_owned(self, param: Tensor, entries: dict[str, Any]) -> dict[str, Any]:
        member = self._layout.members[id(param)]
        if member.courier is None or not (keys := self._owned(member)):
            return entries
        owned = {key: entry for key, entry in entries.items() if key in keys}
        return {**entries, **member.courier.announce(member.owner, owned)}

    def run(self, engine: _engine.Engine) -> None:
        super().run(engine)
        members = (self._layout.members[id(local.param)] for local in self.locals)
        for sharers, found in _by_sharers(member for member in members if member.sharded_over):
            buckets.gather([_cut_first(member.param, member) for member in found], sharers)

    def _owned(self, member: PlacedParameter) -> set[str]:
        return owned_state(member.param, self._groups[member.group], self.rule)

    def _drop_what_others_own(self) -> None:
        """Left from before the matrix had an owner, it would grow stale and could end up in a checkpoint."""
        for member in self._layout.members.values():
            if not member.is_owner and (entries := self.state.get(member.param)):
                for key in self._owned(member):
                    entries.pop(key, None)

    def _grad(self, member: PlacedParameter) -> Tensor | None:
        main = (
            getattr(member.param, "main_grad", None) if self._groups[member.group].get("main_grad") else None
        )
        grad = member.param.grad if main is None else main
        if grad is not None:
            check_plain(grad, f"the gradient of {member.name}")
        return grad

    def _reduce(self, members: list[PlacedParameter], sharers: Axis) -> None:
        """Averages gradients over the ranks. A missing one counts as zeros, unless all ranks lack it."""
        grads = [self._grad(member) for member in members]
        has = torch.tensor([grad is not None for grad in grads], dtype=torch.int32, device="cpu")
        anywhere = has.to(members[0].param.device, non_blocking=True, copy=True)
        dist.all_reduce(anywhere, group=sharers.group)
        # Reading the answer would wait for the GPU, and a rank that has every gradient knows it.
        present = (has if has.all() else anywhere).tolist()

        wholes, means = [], []
        for member, grad, count in zip(members, grads, present, strict=True):
            param = member.param
            if not count or member.place is None:
                continue
            whole = param.new_zeros(()).expand(param.shape) if grad is None else grad
            mean = self._means[id(param)] = param.new_empty(member.place.shape, dtype=torch.float32)
            if member.sharded_over:
                wholes.append(_cut_first(whole, member))
                means.append(_cut_first(mean, member))
            else:
                mean.copy_(sharers.gathered(whole.detach().float().reshape(1)).mean())
        buckets.reduce_scatter(wholes, means, sharers)
