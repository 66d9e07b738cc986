"""Works out which parameter of a state dict is which of the optimizer's."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from schuss._checkpoint.codes import unlocked
from schuss._checkpoint.state import OPTIONAL
from schuss._model import bare_names
from schuss._step.driver import Group

# Keys of the first group that are about the whole optimizer.
WHOLE_RUN = ("progress", "format_version")


class Source(NamedTuple):
    group: int
    key: int | str


def _names(groups: Sequence[Group]) -> list[str] | None:
    if any(len(group.get("param_names") or ()) != len(group["params"]) for group in groups):
        return None
    return bare_names([name for group in groups for name in group.get("param_names") or ()])


def regroup(
    saved: Mapping[str, Any],
    live: list[Group],
    names: Sequence[str] | None,
    registered: Sequence[Tensor | None],
) -> dict[str, Any]:
    """The state dict with its parameters in the live groups and order.

    A group takes the options of the saved groups that its parameters come from, except those that tell these
    groups apart, or tell it from another live group of the same origin: they are the point of regrouping.

    Args:
        names: Of the live parameters, in the place of their `param_names`.
        registered: The model's parameters in its own order, if that is known.
    """
    old = list(map(unlocked, checked_groups(saved)))
    sources = iter(_match(saved, live, bare_names(names) if names else _names(live), registered))
    members = [[next(sources) for _ in group["params"]] for group in live]
    moved = _moved_to_fallback(members, old, live)
    origins = [sorted({source.group for source in found if source not in moved}) for found in members]
    groups = []
    for number, origin in enumerate(origins):
        if not origin and number < len(old) and not old[number]["params"]:
            origin = [number]
        parents = [old[index] for index in origin] or [{}]
        siblings = [group for group, other in zip(live, origins, strict=True) if set(other) & set(origin)]
        kept = {
            key: value for key, value in parents[0].items() if _alike(key, parents) and _alike(key, siblings)
        }
        groups.append({**kept, "params": [source.key for source in members[number]]})
    groups[0] |= {key: group[key] for group in reversed(old) for key in WHOLE_RUN if key in group}
    state = dict(saved["state"])
    for key in (source.key for source in moved if state.get(source.key)):
        state[key] = {name: entry for name, entry in state[key].items() if name in OPTIONAL} | {"step": 0}
    return {**saved, "state": state, "param_groups": groups}


def _moved_to_fallback(members: list[list[Source]], old: list[Group], live: list[Group]) -> set[Source]:
    """The parameters that have left a matrix rule which others keep. Only such a rule has 'flatten'."""
    matrix_rules = [group["rule"] for group in live if "flatten" in group and "rule" in group]
    moved = {
        source: name
        for group, found in zip(live, members, strict=True)
        for source, name in zip(found, group.get("param_names", ()), strict=False)
        if "flatten" not in group and old[source.group].get("rule") in matrix_rules
    }
    if moved:
        warnings.warn(
            f"schuss: the saved run gave its matrix rule to {len(moved)} of the parameters that now have a "
            f'pointwise one, such as "{min(moved.values())}". They start without moments. To go on as '
            "before, name the matrix rule in an entry for them.",
            stacklevel=2,
        )
    return set(moved)


def _alike(key: str, groups: Sequence[Group]) -> bool:
    return len(groups) < 2 or len({repr(group[key]) for group in groups if key in group}) < 2


def _match(
    saved: Mapping[str, Any], live: list[Group], ours: list[str] | None, registered: Sequence[Tensor | None]
) -> list[Source]:
    """The source of each live parameter, counting through all groups."""
    groups = saved["param_groups"]
    sources = [Source(number, key) for number, group in enumerate(groups) for key in group["params"]]
    theirs = _names(groups)
    if sources and all(isinstance(source.key, str) for source in sources):
        # torch.distributed.checkpoint lists them in the live order, beside the `param_names` of the old one.
        keys = bare_names([str(source.key) for source in sources])
        theirs = keys if ours and not set(keys).isdisjoint(ours) else None
    if ours is not None and theirs is not None:
        return sources if ours == theirs else _by_name(ours, theirs, sources, saved["state"])
    if len(groups) == 1 and registered:
        return _by_registration(live, registered, sources)
    _check_same_outline(groups, live)
    return sources


def checked_groups(saved: Mapping[str, Any]) -> Sequence[Group]:
    groups = saved.get("param_groups")
    if not isinstance(saved.get("state"), Mapping) or not isinstance(groups, list | tuple) or not groups:
        raise ValueError("the state dict lacks 'state' or 'param_groups'. Pass an optimizer's state_dict().")
    for number, group in enumerate(groups):
        keys = group.get("params") if isinstance(group, Mapping) else None
        if not isinstance(keys, list | tuple) or not all(isinstance(key, int | str) for key in keys):
            raise ValueError(f"group {number} of the state dict lists no 'params'. Pass a whole state dict.")
        if not isinstance(group.get("param_names"), list | tuple | None):
            raise ValueError(f"'param_names' in group {number} of the state dict is no list. Remove it.")
        for key in keys:
            if not isinstance(saved["state"].get(key), Mapping | None):
                raise ValueError(f"the saved state under {key!r} is no dictionary. Pass a whole state dict.")
    return groups


def _by_name(
    ours: list[str], theirs: list[str], sources: list[Source], state: Mapping[Any, Any]
) -> list[Source]:
    for names in (ours, theirs):
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise ValueError(f'two parameters are named "{twice}". List them in the order of the state dict.')
    by_name = dict(zip(theirs, sources, strict=True))
    fix = "If it was renamed, change 'param_names' in the state dict."
    for name in ours:
        if name not in by_name:
            raise ValueError(f'the state dict has no parameter "{name}". {fix}')
    found = [by_name.pop(name) for name in ours]
    for name, source in by_name.items():
        if state.get(source.key):
            raise ValueError(f'the state dict has state for "{name}", which the optimizer lacks. {fix}')
    return found


def _by_registration(
    live: list[Group], registered: Sequence[Tensor | None], sources: list[Source]
) -> list[Source]:
    """One group without names was made of `model.parameters()`, or of those among them that are trained."""
    params = [param for group in live for param in group["params"]]
    trained = set(map(id, params))
    order = [id(p) for p in registered if len(sources) == len(registered) or id(p) in trained]
    if len(order) != len(sources) or not trained <= set(order):
        raise ValueError(
            f"the state dict has {len(sources)} parameters without names, but the optimizer has "
            f"{len(params)}. Add 'param_names' to its group."
        )
    by_id = dict(zip(order, sources, strict=True))
    return [by_id[id(param)] for param in params]


def _check_same_outline(saved: Sequence[Group], live: list[Group]) -> None:
    fix = "Group them alike, or have 'param_names' on both sides."
    if len(saved) != len(live):
        raise ValueError(f"the state dict has {len(saved)} groups, but the optimizer has {len(live)}. {fix}")
    for number, (old, new) in enumerate(zip(saved, live, strict=True)):
        if len(old["params"]) != len(new["params"]):
            raise ValueError(
                f"group {number} has {len(old['params'])} parameters in the state dict, but "
                f"{len(new['params'])} in the optimizer. {fix}"
            )
