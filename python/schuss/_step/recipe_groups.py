"""Keeps the groups of an optimizer from `schuss.build` true to its recipe as parameters are unfrozen.

Groups keep their order, and new ones come last. Within a group, parameters are in the model's order.
A load brings back the saved members and order: a parameter's position seeds its rounding noise, and torch's
schedulers save their rates by a group's position.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from schuss import _engine
from schuss._checkpoint.match_parameters import checked_groups
from schuss._model import Inventory, bare_names
from schuss._recipe import Recipe
from schuss._step import schedulers
from schuss._step.driver import Group
from schuss._step.frozen import FrozenParameters

if TYPE_CHECKING:
    from schuss._plan import Predicates
    from schuss._step.optimizer import Optimizer

# A key of the recipe's groups once one has been added, or their order is not the one that `build` would give.
_POSITION = "group_position"


class RecipeGroups:
    """Parameters are known by name, since hosts replace both tensors and groups."""

    _infers_stacks = True  # False while it goes on from a checkpoint that has them under the fallback

    def __init__(self, inventory: Inventory, recipe: Recipe, predicates: Predicates | None) -> None:
        self._recipe, self._described = recipe, inventory.described
        named = [(info.name, tensor) for info, tensor in zip(self._described, inventory.tensors, strict=True)]
        # Their answers, since the functions themselves may not pickle.
        self._tagged = {
            tag: {position for position, pair in enumerate(named) if predicate(*pair)}
            for tag, predicate in (predicates or {}).items()
        }
        self._members: set[str] = set()  # those that the recipe has placed
        self._late: set[str] = set()  # those among them that were frozen at first
        distinct = [pair for pair, info in zip(named, self._described, strict=True) if info.tied_to is None]
        self._order = [name for name, _ in distinct]
        self._unattached = inventory.modules, [(name, p) for name, p in distinct if not p.requires_grad]

    def attach(self, optimizer: Optimizer) -> None:
        modules, frozen = vars(self).pop("_unattached")
        self._members = self._members or set(_named(optimizer.param_groups))
        self._frozen = FrozenParameters(modules, optimizer._admit_unfrozen)
        for name, param in frozen:
            self._frozen.add(name, param)

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in vars(self).items() if key != "_frozen"}
        return state if "_unattached" in state else {**state, "_unattached": ([], self._frozen.items())}

    def admit_unfrozen(self, optimizer: Optimizer) -> list[Tensor]:
        """Puts the parameters that have come to require a gradient into their groups, and returns them."""
        if self._frozen.are_all_frozen():
            return []
        unfrozen = {name: param for name, param in self._frozen.items() if param.requires_grad}
        grouped = _ids(optimizer.param_groups)
        joining = {name: param for name, param in unfrozen.items() if id(param) not in grouped}
        if joining:
            self._change(optimizer, joining, set())
        for name in unfrozen:  # also those that the recipe excludes, or that the user has placed
            self._frozen.discard(name)
        return [param for name, param in joining.items() if name in self._members]

    def prepare_added(self, optimizer: Optimizer, group: Group) -> None:
        """Names the parameters of a group that the user adds, as torch wants beside named ones."""
        given = group["params"]
        if isinstance(given, set):  # torch refuses it
            return
        given = [given] if isinstance(given, Tensor) else list(given)
        groups = optimizer.param_groups
        names = {id(p): name for name, p in reversed([*self._frozen.items(), *self._frozen.in_model()])}
        if "param_names" in groups[0] and "param_names" not in group:
            given = [
                (names.get(id(item), f"group{len(groups)}.{i}"), item) if isinstance(item, Tensor) else item
                for i, item in enumerate(given)
            ]
        group["params"] = given
        added = {id(item[1] if isinstance(item, tuple) else item) for item in given}
        if leaving := {name for name, p in _named(groups).items() if name in self._late and id(p) in added}:
            self._change(optimizer, {}, leaving)

    def as_saved(self, optimizer: Optimizer, saved: Mapping[str, Any]) -> Callable[[], None] | None:
        """Gives the optimizer new groups, with the members and order of the state dict's, if they differ.

        The caller puts the old ones back, and calls the result once the load is certain.
        """
        saved_groups = _saved_names(saved, self._order)
        listed = {name for _, entries in saved_groups for name in entries}
        if listed.isdisjoint(self._members):
            return None
        frozen, grouped = dict(self._frozen.items()), _ids(optimizer.param_groups)
        joining: dict[str, Tensor] = {}
        for group, entries in saved_groups:
            # Any other group was added by the user, who adds it again before loading, as with torch.
            if _POSITION in group or not self._members.isdisjoint(entries):
                waiting = (name for name in entries if name in frozen and id(frozen[name]) not in grouped)
                joining |= {name: frozen[name] for name in waiting if entries[name] or _POSITION in group}
            _warn_of_unread_state(group, frozen.keys() - entries.keys())
        leaving = (self._members - listed) & _named(optimizer.param_groups).keys()
        infers_stacks, moving = self._stacks_as_saved(saved_groups, optimizer.param_groups)
        is_ordered = leaving or moving or any(_POSITION in group for group, _ in saved_groups)
        if not (joining or is_ordered or infers_stacks != self._infers_stacks):
            return None
        positions = {
            name: group.get(_POSITION, number) if is_ordered else 0
            for number, (group, entries) in enumerate(saved_groups)
            for name in entries
        }
        follow = schedulers.follower(optimizer.param_groups)
        origins, record = self._rearrange(
            optimizer, joining | moving, leaving | moving.keys(), positions, infers_stacks
        )

        def commit() -> None:
            follow(origins)
            record()
            if moving and not infers_stacks:
                warnings.warn(
                    f'schuss: the saved run trained {len(moving)} stacked weights, such as "{min(moving)}", '
                    "with the fallback rule, so they go on with it. To give them the matrix rule, name that "
                    "in an entry for them, with 'flatten: false'.",
                    stacklevel=2,
                )
            if leaving:
                warnings.warn(
                    f"schuss: the state dict lacks {len(leaving)} of the parameters, such as "
                    f'"{min(leaving)}". They are taken to have been frozen, and start without state.',
                    stacklevel=2,
                )

        return commit

    def registered(self, groups: list[Group]) -> list[Tensor | None]:
        """The model's parameters in its own order, with None for one that is in no group."""
        named = _named(groups)
        return [named.get(name) for name in self._order]

    def _stacks_as_saved(
        self, saved_groups: list[tuple[Group, dict[str, bool]]], groups: list[Group]
    ) -> tuple[bool, dict[str, Tensor]]:
        """Whether the saved run gave the matrix rule to the stacks that the planner infers, as that of
        format 1 did not. And the parameters that have to change their group for that."""
        saved = {name: group.get("rule") for group, entries in saved_groups for name in entries}
        if not self._has_fallback() or all(len(i.shape) < 3 for i in self._described):
            return self._infers_stacks, {}
        known = saved.keys() & self._order
        ours, other = (
            {name: options["rule"] for names, options in self._plan(known, infers) for name in names}
            for infers in (self._infers_stacks, not self._infers_stacks)
        )
        if ours == other or not other.items() <= saved.items():
            return self._infers_stacks, {}
        named = _named(groups)
        moving = {
            name: named[name] for name in self._members & named.keys() if ours.get(name) != other.get(name)
        }
        return not self._infers_stacks, moving

    def _change(self, optimizer: Optimizer, joining: dict[str, Tensor], leaving: set[str]) -> None:
        """In place, since wrappers share the list and its dictionaries."""
        live = optimizer.param_groups
        follow = schedulers.follower(live)
        try:
            origins, record = self._rearrange(optimizer, joining, leaving, {}, self._infers_stacks)
            groups = optimizer.param_groups
        finally:
            optimizer.param_groups = live
        kept = {number: live[number] for number, _ in origins}
        for position, (group, (number, _)) in enumerate(zip(groups, origins, strict=True)):
            if number in kept:  # new groups come last, so this is the old one itself
                groups[position] = kept.pop(number)
                groups[position].update(group)
        live[:] = groups
        follow(origins)
        record()
        optimizer._hooks.claim(optimizer)

    def _rearrange(
        self,
        optimizer: Optimizer,
        joining: dict[str, Tensor],
        leaving: set[str],
        positions: dict[str, int],
        infers_stacks: bool,
    ) -> tuple[list[schedulers.Origin], Callable[[], None]]:
        """Sets `optimizer.param_groups` to changed copies. The rest changes when the result is called.

        A parameter that is both leaving and joining changes its group.
        """
        tensors = _named(optimizer.param_groups) | joining
        members = (self._members & tensors.keys()) - leaving
        planned = self._plan(members | joining.keys(), infers_stacks)
        groups = optimizer.param_groups = [dict(group) for group in optimizer.param_groups]
        count = len(groups)
        origins = [schedulers.Origin(number) for number in range(count)]
        homes = {name: number for number, group in enumerate(groups) for name in group.get("param_names", ())}
        # New groups follow the schedule of the first that has a learning rate.
        rates = ((homes[name], own["lr"]) for names, own in planned for name in names if name in members)
        leader, leader_lr = min((pair for pair in rates if pair[1]), default=(0, None))

        emptied = set()
        for number, group in enumerate(groups):
            if not leaving.isdisjoint(names := group.get("param_names", [])):
                self._set_members(group, [name for name in names if name not in leaving], tensors)
                emptied |= set() if group["params"] else {number}

        for names, options in planned:
            new = [name for name in names if name in joining]
            home = next((homes[name] for name in names if name in members), None)
            if home is not None and new:
                self._set_members(groups[home], [*groups[home]["param_names"], *new], tensors)
            elif new:
                optimizer._add_group({"params": [(name, tensors[name]) for name in new], **options})
                is_scaled = leader_lr and options["lr"] is not None
                origins.append(schedulers.Origin(leader, options["lr"] / leader_lr if is_scaled else 1))
                groups[-1] |= (
                    schedulers.scheduled_like(groups[leader], origins[-1].ratio) if is_scaled else {}
                )
                groups[-1] |= {"train_mode": True} if "train_mode" in groups[-1] else {}
            members |= set(new)

        numbers = [number for number in range(len(groups)) if number not in emptied]
        if positions:
            numbers.sort(key=lambda n: positions.get(next(iter(groups[n].get("param_names", ())), ""), n))
        optimizer.param_groups = [groups[number] for number in numbers]
        firsts = [group["param_names"][:1] for group in optimizer.param_groups if "param_names" in group]
        is_as_built = firsts[: len(planned)] == [names[:1] for names, _ in planned]
        if len(groups) > count or not is_as_built or _POSITION in groups[0]:
            for position, group in enumerate(optimizer.param_groups):
                if not members.isdisjoint(group.get("param_names", ())):
                    group[_POSITION] = position

        def record() -> None:
            self._members, self._late = members, (self._late | (joining.keys() - leaving)) & members
            self._infers_stacks = infers_stacks
            for name in joining:
                self._frozen.discard(name)
            for name in leaving - joining.keys():
                self._frozen.add(name, tensors[name])

        return [origins[number] for number in numbers], record

    def _set_members(self, group: Group, names: list[str], tensors: dict[str, Tensor]) -> None:
        order = {name: position for position, name in enumerate(self._order)}
        group["param_names"] = sorted(names, key=lambda name: order.get(name, len(order)))
        group["params"] = [tensors[name] for name in group["param_names"]]

    def _has_fallback(self) -> bool:
        return "flatten" in _engine.rule_defaults(self._recipe.to_dict()["rule"])

    def _plan(self, trainable: set[str], infers_stacks: bool) -> list[tuple[list[str], Group]]:
        """Each group's names and options, as `build` would give them."""
        described = [info._replace(trainable=info.name in trainable) for info in self._described]
        tests: dict[str, Callable[[int], bool]] = {
            tag: found.__contains__ for tag, found in self._tagged.items()
        }
        recipe = self._recipe if infers_stacks else Recipe(self._recipe, infer_stacks=False)
        groups, _, _ = recipe._checked.plan(described, tests)
        return [([described[i].name for i in members], options) for members, _, _, options, *_ in groups]


def _ids(groups: list[Group]) -> set[int]:
    return {id(param) for group in groups for param in group["params"]}


def _named(groups: list[Group]) -> dict[str, Tensor]:
    return {name: p for g in groups for name, p in zip(g.get("param_names", ()), g["params"], strict=False)}


def _saved_names(saved: Mapping[str, Any], order: list[str]) -> list[tuple[Group, dict[str, bool]]]:
    """Each saved group, and whether each of its parameters has state. Nothing, if they have no names."""
    groups = checked_groups(saved)
    keys = [key for group in groups for key in group["params"]]
    names = bare_names(key for key in keys if isinstance(key, str))
    if set(names).isdisjoint(order):
        names = bare_names(name for group in groups for name in group.get("param_names") or ())
    if not names and len(groups) == 1:
        names = order
    if len(names) != len(keys):
        return []
    each = iter(names)
    return [
        (group, {next(each): bool(saved["state"].get(key)) for key in group["params"]}) for group in groups
    ]


def _warn_of_unread_state(group: Group, unread: set[str]) -> None:
    """torch.distributed.checkpoint reads state only for the parameters that are in the groups."""
    if lost := unread.intersection(group.get("param_names") or ()):
        warnings.warn(
            f'schuss: the saved run listed "{min(lost)}", but no state was read for it, as it is frozen. '
            "If it was trained, unfreeze it before asking torch.distributed.checkpoint for the state dict.",
            stacklevel=2,
        )
