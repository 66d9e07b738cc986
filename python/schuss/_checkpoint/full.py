"""State dicts of whole tensors, and their way through torch's `StateDictOptions(full_state_dict=True)`.

To load one, torch asks for the optimizer's own state dict and copies the saved values over it. Whatever the
checkpoint lacks would keep its live value, whatever the live dict lacks would reach only the first rank, and
shards would be cast and cut as if contiguous. So torch gets an empty template. It then passes the saved dict
on as it is, and the optimizer divides it among the ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from schuss._checkpoint import loading, state_dicts
from schuss._checkpoint.formats import with_tensors_on_cpu
from schuss._distributed.collectives import Axis, on_all_or_none
from schuss._step.driver import Group
from schuss._step.groups import is_flattened

if TYPE_CHECKING:
    from schuss._distributed.rank_plan import RankPlan
    from schuss._step.optimizer import Optimizer

_TEMPLATE = "schuss_template"  # a key that comes back from torch, and says whether only rank 0 has the rest


def _rank_plan(optimizer: Optimizer) -> RankPlan | None:
    return optimizer._process_groups.rank_plan(optimizer.param_groups, optimizer._rule)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def is_divided(optimizer: Optimizer) -> bool:
    """Whether some rank's state dict lacks a part of the state."""
    plan = _rank_plan(optimizer)
    return plan is not None and plan.divides_state


def flat_plan(optimizer: Optimizer) -> RankPlan | None:
    """The plan, if FSDP1 shards any parameter."""
    plan = _rank_plan(optimizer) if any(map(is_flattened, _parameters(optimizer))) else None
    return plan if plan and plan.flat_shards else None


def gather(
    optimizer: Optimizer, own: dict[str, Any], *, keep: bool | Callable[[int], bool] = True
) -> dict[str, Any]:
    """Every rank calls it, and gets whole tensors on the CPU for the parameters that it is to `keep`."""
    driver, params, state = optimizer._driver(), _parameters(optimizer), {}
    for key, entries in sorted(own["state"].items()):
        whole = driver.with_owned(params[key], state_dicts.whole(entries))
        if keep(key) if callable(keep) else keep:
            state[key] = whole
    return {**own, "state": state}


def with_int32_remainders(saved: dict[str, Any]) -> dict[str, Any]:
    """torch broadcasts every tensor of a full state dict that it loads, and no back end sends int16."""
    state = {key: dict(entries) for key, entries in saved["state"].items()}
    for entries in state.values():
        if "weight_remainder" in entries and entries["weight_remainder"].dtype == torch.int16:
            entries["weight_remainder"] = entries["weight_remainder"].int()
    return {**saved, "state": state}


def template(optimizer: Optimizer, own: dict[str, Any], saved: Mapping[str, Any] | None) -> dict[str, Any]:
    """`saved` is None if torch is to broadcast rank 0's. Otherwise the template needs all of its keys."""
    groups = [{"params": group["params"], _TEMPLATE: saved is None} for group in own["param_groups"]]
    state = {}
    if saved:
        outline = tree_map_only(Tensor, lambda _: torch.zeros(1, device="cpu"), saved)
        names = [name for group in outline["param_groups"] for name in group["params"]]
        state = {index: outline["state"].get(name, {}) for index, name in enumerate(names)}
        groups = [theirs | ours for theirs, ours in zip(outline["param_groups"], groups, strict=False)]
    # torch broadcasts on the device of the template's tensors, and moves saved ones there.
    device = _parameters(optimizer)[0].device if saved is None else "cpu"
    state[0] = {**state.get(0, {}), _TEMPLATE: torch.zeros(1, device=device)}
    return {"state": state, "param_groups": groups}


def is_filled_template(saved: Mapping[str, Any]) -> bool:
    groups = saved.get("param_groups")
    return isinstance(groups, list) and any(isinstance(g, Mapping) and _TEMPLATE in g for g in groups)


def loader(optimizer: Optimizer, filled: Mapping[str, Any]) -> Callable[[], list[Group]]:
    """Checks what torch has put into the template. Ranks that share state all raise, or none does."""
    saved = _without_template(filled)
    if filled["param_groups"][0][_TEMPLATE]:
        saved, axes = _from_first_rank(optimizer, saved), [Axis()]
    else:
        plan = _rank_plan(optimizer)
        axes = plan.spans if plan and plan.divides_state else []

    def check() -> Callable[[], list[Group]]:
        if all(group.keys() == {"params"} for group in saved["param_groups"]):
            raise ValueError(
                "a rank was given an empty full state dict. With cpu_offload only rank 0 gets one, so load "
                "it with broadcast_from_rank0=True."
            )
        return loading.prepare(optimizer, saved)

    return on_all_or_none(check, axes)


def _without_template(filled: Mapping[str, Any]) -> dict[str, Any]:
    def stripped(entries: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in entries.items() if key != _TEMPLATE}

    groups = [stripped(group) for group in filled["param_groups"]]
    # torch has turned the keys of the state into strings, also where the groups list numbers.
    keys = {str(key): key for group in groups for key in group["params"]}
    state = {keys.get(key, key): stripped(entries) for key, entries in filled.get("state", {}).items()}
    return {**filled, "state": {key: own for key, own in state.items() if own}, "param_groups": groups}


def _from_first_rank(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Rank 0's state dict. Its tensors travel one by one, and each rank keeps its part on the CPU."""
    from schuss._checkpoint import entries as _entries

    def outlined(entries: Mapping[str, Any]) -> dict[str, Any]:
        tensors = {key: entry for key, entry in entries.items() if isinstance(entry, Tensor) and entry.ndim}
        return {**entries, **{key: torch.empty_like(entry, device="meta") for key, entry in tensors.items()}}

    outlines = {name: outlined(entries) for name, entries in saved["state"].items()}
    box: list[dict[str, Any]] = [with_tensors_on_cpu({**saved, "state": outlines})]
    dist.broadcast_object_list(box, src=0)
    received, world, plan = box[0], Axis(), _rank_plan(optimizer)
    # torch lists names in the live order. State that is listed by number is kept whole, and matched later.
    names = [name for group in received["param_groups"] for name in group["params"]]
    placed = dict(zip(names, plan.parameters.values(), strict=False)) if plan else {}
    for name, entries in received["state"].items():
        outline = {key: entry for key, entry in entries.items() if getattr(entry, "is_meta", False)}
        own = placed.get(name) if isinstance(name, str) else None
        room = _entries.room_for(outline, own, optimizer.param_groups, optimizer._rule)
        for key, like in outline.items():
            whole = world.broadcast(saved["state"][name][key] if world.rank == 0 else like)
            del entries[key]
            if key in room:
                entries[key] = _entries.fill(room[key], whole)
    return received
