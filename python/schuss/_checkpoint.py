"""Loads a state dict. torch's loader would round the state to the parameter's dtype and check no shape."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from schuss import _engine, _foreign, _groups, _state
from schuss._local import Group, Host, State

_STORAGE = ("master", "state_dtype", "offload")

# These describe the run that loads, not the one that saved.
_ALWAYS_LIVE = (
    *("params", "param_names", "rule", "fixed_fields", "schedule", "weight_decay_schedule", "clip_schedule"),
    *_STORAGE,
    *("main_grad", "capturable", "shard", "in_backward"),
)


def write_progress(engine: _engine.Engine, groups: list[Group]) -> None:
    """Puts optimizer-wide state into the groups, the only place where distributed checkpoints keep it."""
    progress = engine.progress(groups)
    for group, counters in zip(groups, progress.pop("groups"), strict=True):
        group.update(counters)
    groups[0].pop("progress", None)
    if progress:
        groups[0]["progress"] = progress


def load(saved: Mapping[str, Any], live: list[Group], host: Host, engine: _engine.Engine) -> list[Group]:
    """Checks everything, then replaces the state and the progress. Returns the new groups."""
    _check_outline(saved, live)
    saved = _foreign.translate(saved, live, host.rule)
    groups = [
        _merge(number, old, new, host.rule)
        for number, (old, new) in enumerate(zip(live, saved["param_groups"], strict=True))
    ]
    loads: list[_state.Load] = []
    sources: dict[Tensor, Mapping[str, Any]] = {}
    index = 0
    for group, saved_group in zip(groups, saved["param_groups"], strict=True):
        for position, (param, key) in enumerate(zip(group["params"], saved_group["params"], strict=True)):
            if entries := saved["state"].get(key):
                name = _groups.parameter_name(group, position, index + position)
                loads.append(_state.Load(host.local(param, None, group, name), entries, saved_group, name))
                sources[param] = entries
        index += len(group["params"])

    engine.restore(groups, _progress(saved["param_groups"], groups, engine, loads))
    _keep_reusable(host.state, sources)
    for load in loads:
        load.install()
    return groups


def plain(saved: Mapping[str, Any], live: list[Group], host: Host) -> dict[str, Any]:
    """A state dict of the live groups, with fp32 state and no masters. Tensors leave the GPU one by one."""
    state, groups = {}, []
    for group, saved_group in zip(live, saved["param_groups"], strict=True):
        wide = {**group, "state_dtype": "fp32", "master": "none", "offload": False}
        groups.append({key: value for key, value in saved_group.items() if key not in _STORAGE})
        for position, (param, key) in enumerate(zip(group["params"], saved_group["params"], strict=True)):
            if entries := saved["state"].get(key):
                name = _groups.parameter_name(group, position, key)
                built = _state.Load(host.local(param, None, wide, name), entries, saved_group, name).build({})
                state[key] = {
                    k: value.cpu() if type(value) is Tensor else value for k, value in built.items()
                }
    return {"state": state, "param_groups": groups}


def _keep_reusable(state: State, sources: Mapping[Tensor, Mapping[str, Any]]) -> None:
    """Drops all state that may not be loaded into. The state dict may be this optimizer's own, which shares
    its dictionaries, and whose tensors may be bound for other parameters."""
    bound_for = {id(entry): param for param, entries in sources.items() for entry in entries.values()}
    for param in list(state):
        old = state.pop(param)
        if param in sources:
            state[param] = {
                key: entry for key, entry in old.items() if bound_for.get(id(entry), param) is param
            }


def _check_outline(saved: Mapping[str, Any], live: list[Group]) -> None:
    groups = saved.get("param_groups")
    if not isinstance(saved.get("state"), Mapping) or not isinstance(groups, list | tuple):
        raise ValueError("the state dict lacks 'state' or 'param_groups'. Pass an optimizer's state_dict().")
    if len(groups) != len(live):
        raise ValueError(
            f"the state dict has {len(groups)} groups, but the optimizer has {len(live)}. Group them alike."
        )
    for number, (old, new) in enumerate(zip(live, groups, strict=True)):
        keys = new.get("params") if isinstance(new, Mapping) else None
        if not isinstance(keys, list | tuple) or not all(isinstance(key, int | str) for key in keys):
            raise ValueError(f"group {number} of the state dict lists no 'params'. Pass a whole state dict.")
        if len(keys) != len(old["params"]):
            raise ValueError(
                f"group {number} has {len(keys)} parameters in the state dict, but {len(old['params'])} in "
                "the optimizer. Group them alike."
            )


def _merge(number: int, live: Group, saved: Group, rule: str) -> Group:
    """Saved options replace live ones. A key that the checkpoint lacks keeps its live value."""
    fixed = {*_ALWAYS_LIVE, *live.get("fixed_fields", ()), "progress"}
    if live.get("rule", rule) == "adamw":
        fixed.add("decoupled_weight_decay")
    group = {**live, **{key: copy.deepcopy(value) for key, value in saved.items() if key not in fixed}}
    try:
        _engine.state_specs(group, rule, "float32", ())
    except ValueError as error:
        raise ValueError(f"group {number} of the state dict: {error}") from None
    return group


def _progress(
    saved: list[Group], groups: list[Group], engine: _engine.Engine, loads: list[_state.Load]
) -> Group:
    """A checkpoint without a clock has come as far as its most updated parameter."""
    steps = max((load.step for load in loads), default=0)
    progress = saved[0].get("progress", {})
    if not isinstance(progress, Mapping):
        raise ValueError("'progress' in the state dict must be a dictionary. Remove it to start it afresh.")
    names = engine.progress(groups)["groups"]
    counters = [{key: group.get(key) for key in own} for group, own in zip(saved, names, strict=True)]
    return {"updates": steps, "attempts": steps, **progress, "groups": counters}
