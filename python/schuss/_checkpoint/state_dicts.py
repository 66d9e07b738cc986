"""Loads a state dict. torch's loader would round the state to the parameter's dtype and check no shape."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from schuss import _engine
from schuss._checkpoint import foreign
from schuss._checkpoint import state as _state
from schuss._checkpoint.match_parameters import WHOLE_RUN
from schuss._step import groups as _groups
from schuss._step.driver import Group, StandIn, State, StepDriver, dtype_name

FORMAT_VERSION = 1

_SHARDING = ("shard", "reduce_grads")
_STORAGE = ("master", "state_dtype", "offload")

# These describe the run that loads, not the one that saved.
_ALWAYS_LIVE = (
    *("params", "param_names", "rule", "fixed_fields", "schedule", "weight_decay_schedule", "clip_schedule"),
    *_STORAGE,
    *("main_grad", "capturable", *_SHARDING, "in_backward"),
)


def write_progress(engine: _engine.Engine, groups: list[Group]) -> None:
    """Puts optimizer-wide state into the groups, the only place where distributed checkpoints keep it."""
    progress = engine.progress(groups)
    for group, counters in zip(groups, progress.pop("groups"), strict=True):
        group.update(counters)
    groups[0].pop("progress", None)
    if progress:
        groups[0]["progress"] = progress


def stamp(saved: dict[str, Any]) -> dict[str, Any]:
    """Finishes what torch's `state_dict` has packed.

    torch.distributed.checkpoint keeps nothing but state and groups, and wants to find each of their keys in a
    checkpoint. So the first group has the version only beside entries that torch's optimizers lack anyway,
    and how a run is sharded becomes an empty dict: the key is there, but nothing is stored or looked for.
    """
    groups = saved["param_groups"]
    for group in groups:
        group.update({key: {} for key in _SHARDING if key in group})
    keys = {key for entries in saved["state"].values() for key in entries}
    if "progress" in groups[0] or any(str(key).endswith(("_scale", "_remainder", "_weight")) for key in keys):
        groups[0]["format_version"] = FORMAT_VERSION
    return {**saved, "format_version": FORMAT_VERSION}


def loader(
    saved: Mapping[str, Any], live: list[Group], driver: StepDriver, engine: _engine.Engine
) -> Callable[[], list[Group]]:
    """Checks a state dict with the live outline. The result replaces state and progress, and returns the new
    groups."""
    _check_version(saved)
    saved = foreign.translate(saved, live, driver.rule)
    groups = [
        _merge(number, old, new, driver.rule)
        for number, (old, new) in enumerate(zip(live, saved["param_groups"], strict=True))
    ]
    loads: list[_state.Load] = []
    sources: dict[Tensor, Mapping[str, Any]] = {}
    index = 0
    for group, saved_group in zip(groups, saved["param_groups"], strict=True):
        for position, (param, key) in enumerate(zip(group["params"], saved_group["params"], strict=True)):
            if entries := saved["state"].get(key):
                name = _groups.parameter_name(group, position, index + position)
                stand_in = driver.stand_in(param, None, group, name)
                loads.append(_state.Load(stand_in, _own_part(stand_in, entries, name), saved_group, name))
                sources[param] = entries
        index += len(group["params"])

    def install() -> list[Group]:
        engine.restore(groups, _progress(saved["param_groups"], groups, engine, loads))
        _keep_reusable(driver.state, sources)
        for load in loads:
            load.install()
        return groups

    return install


def plain(saved: Mapping[str, Any], live: list[Group], driver: StepDriver) -> dict[str, Any]:
    """A state dict of the live groups, with fp32 state and no masters. Tensors leave the GPU one by one."""
    state, groups = {}, []
    for group, saved_group in zip(live, saved["param_groups"], strict=True):
        wide = {**group, "state_dtype": "fp32", "master": "none", "offload": False}
        groups.append({key: value for key, value in saved_group.items() if key not in _STORAGE})
        for position, (param, key) in enumerate(zip(group["params"], saved_group["params"], strict=True)):
            if entries := saved["state"].get(key):
                name = _groups.parameter_name(group, position, key)
                stand_in = driver.stand_in(param, None, wide, name)
                built = _state.Load(stand_in, _own_part(stand_in, entries, name), saved_group, name).build({})
                state[key] = driver.with_owned(param, whole(in_tensor_order(built, param, wide, driver.rule)))
    return {"state": state, "param_groups": groups}


def whole(entries: Mapping[str, Any]) -> dict[str, Any]:
    """A copy on the CPU of one parameter's state, from all the ranks that hold a part of it."""
    copied = dict(entries)
    for key in sorted((key for key, entry in entries.items() if isinstance(entry, Tensor)), key=str):
        if _is_dtensor(entries[key]):
            from schuss._checkpoint.entries import gathered

            copied[key] = gathered(entries[key])
        copied[key] = copied[key].to("cpu", copy=True)
    return copied


def with_tensor_order(saved: dict[str, Any], live: list[Group], rule: str) -> dict[str, Any]:
    members = [(param, group) for group in live for param in group["params"]]
    state = {
        key: in_tensor_order(entries, *members[key], rule) if isinstance(key, int) else entries
        for key, entries in saved["state"].items()
    }
    return {**saved, "state": state}


def in_tensor_order(entries: dict[str, Any], param: Any, group: Group, rule: str) -> dict[str, Any]:
    """A parameter's live state as it is saved. The two differ only under `_StridedShard`."""
    if not _is_dtensor(param) or not any(hasattr(cut, "split_factor") for cut in param.placements):
        return entries
    from schuss._checkpoint.entries import reorder_lines, shard_of

    return reorder_lines(entries, shard_of(param), group, rule, to_rank_order=False)


def _is_dtensor(entry: object) -> bool:
    """Without importing it."""
    return hasattr(entry, "device_mesh")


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


def _check_version(saved: Mapping[str, Any]) -> None:
    for holder in (saved, saved["param_groups"][0]):
        version = holder.get("format_version", FORMAT_VERSION)
        if not isinstance(version, int) or version != FORMAT_VERSION:
            raise ValueError(
                f"the state dict has the format version {version!r}, but this schuss reads {FORMAT_VERSION}. "
                "Install the release that saved it, or a later one."
            )


def _own_part(stand_in: StandIn, entries: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    _refuse_cast_codes(stand_in, entries, name)
    if stand_in.shard is None and not any(map(_is_dtensor, entries.values())):
        return entries
    from schuss._checkpoint.entries import own_part

    return own_part(stand_in, entries, name)


def _refuse_cast_codes(stand_in: StandIn, entries: Mapping[str, Any], name: str) -> None:
    """torch.distributed.checkpoint reads into the live state. It casts 8-bit codes as if they were numbers,
    and passes over their scales. What gives them away: a row of whole numbers that reach the top codes."""
    for key, live in stand_in.driver.state.get(stand_in.param, {}).items():
        if entries.get(key) is not live or not isinstance(live, Tensor) or not live.is_floating_point():
            continue
        values = stand_in.unwrap(live)
        if values.ndim < 2 or live.numel() < 4096 or values.numel() == 0:
            continue
        row = values[(0,) * (values.ndim - 1)]
        if row.max() > 100 and row.equal(row.round().clamp(0, 255)):
            raise ValueError(
                f"the saved '{key}' of {name} holds 8-bit codes, read into {dtype_name(live)} state. "
                "Load with the 'state_dtype' that saved it, or use schuss.save_checkpoint, which converts."
            )


def _merge(number: int, live: Group, saved: Group, rule: str) -> Group:
    """Saved options replace live ones. A key that the checkpoint lacks keeps its live value."""
    fixed = {*_ALWAYS_LIVE, *live.get("fixed_fields", ()), *WHOLE_RUN}
    if live.get("rule", rule) == "adamw":
        fixed.add("decoupled_weight_decay")
    group = {**live, **{key: copy.deepcopy(value) for key, value in saved.items() if key not in fixed}}
    try:
        _engine.is_matrix_rule({**group, "lr": _rate(group["lr"])}, rule)  # for its checks
    except ValueError as error:
        raise ValueError(f"group {number} of the state dict: {error}") from None
    return group


def _rate(lr: Any) -> Any:
    """The engine looks into a tensor only at a step, which would be too late."""
    if not isinstance(lr, Tensor):
        return lr
    if not _state.is_number(lr):
        raise ValueError(f"'lr' is a tensor of shape {tuple(lr.shape)} on {lr.device}. Save one number.")
    return lr.item()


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
