"""What a state dict holds beyond torch's, and how one is loaded.

torch's loader would round the state to the parameter's dtype and check no shape.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from schuss import _engine
from schuss._checkpoint import codes, foreign, options, other_rules, packages, takeover
from schuss._checkpoint import state as _state
from schuss._distributed.dtensors import is_dtensor
from schuss._step import groups as _groups
from schuss._step.driver import Group, StandIn, State, StepDriver
from schuss._step.matrix_functions import SavedStateCheck

FORMAT_VERSION = 2  # tests/released has files of each format
_SKIPS = "skipped_steps"


def write_progress(engine: _engine.Engine, groups: list[Group]) -> dict[str, Any]:
    """Puts optimizer-wide state into the groups, the only place where distributed checkpoints keep it.

    Returns the entry for the count of skips, which lies beside the groups. torch.distributed.checkpoint fails
    on any value that the live state dict has and the checkpoint lacks, as an older one or one from before the
    first skip would. So the count is the key of an empty dict, in which it finds nothing to look for.
    """
    progress = engine.progress(groups)
    skips = progress.pop(_SKIPS, 0)
    for group, counters in zip(groups, progress.pop("groups"), strict=True):
        group.update(counters)
    groups[0].pop("progress", None)
    if progress:
        groups[0]["progress"] = progress
    return {_SKIPS: {skips: {}}} if skips else {}


def _saved_skips(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Without an entry, the engine works the count out from the clock."""
    entry = saved.get(_SKIPS)
    return {_SKIPS: next(iter(entry))} if isinstance(entry, Mapping) and entry else {}


def stamp(saved: dict[str, Any]) -> dict[str, Any]:
    """Finishes what torch's `state_dict` has packed.

    torch.distributed.checkpoint keeps nothing but state and groups, and wants to find each of their keys in a
    checkpoint. So the first group has the version only beside entries that torch's optimizers lack anyway,
    and how a run is sharded becomes an empty dict: the key is there, but nothing is stored or looked for.
    A stage has no name before its first step, or a partial load would leave the live name in the dict.
    """
    groups = saved["param_groups"]
    codes.remember_versions(saved["state"].values())
    for group in groups:
        group.update({key: {} for key in options.SHARDING if key in group})
        if takeover.stage_of([group]) and not groups[0].get("progress", {}).get("attempts"):
            group["schedule"] = {**group["schedule"], "stage": ""}
        if any(codes.coded_keys(saved["state"].get(key, {})) for key in group["params"]):
            group.update(codes.locked(group))
    keys = {key for entries in saved["state"].values() for key in entries}
    if "progress" in groups[0] or any(str(key).endswith(("_scale", "_remainder", "_weight")) for key in keys):
        groups[0]["format_version"] = FORMAT_VERSION
    return {**saved, "format_version": FORMAT_VERSION}


def loader(
    saved: Mapping[str, Any],
    live: list[Group],
    driver: StepDriver,
    engine: _engine.Engine,
    passed: options.Passed | None,
) -> Callable[[], list[Group]]:
    """Checks a state dict with the live outline. The result replaces state and progress, and returns the new
    groups."""
    _check_version(saved)
    rule = driver.rule
    if "format_version" in saved:
        saved = foreign.without_torch_names(saved)
    saved = packages.from_packages(saved, live, rule)
    saved, notes = other_rules.without_other_rules(foreign.translate(saved, live, rule), live, rule)
    saved_groups = saved["param_groups"]
    groups = [options.merge(old, new, rule) for old, new in zip(live, saved_groups, strict=True)]
    options.check(groups, rule)
    loads, sources = _loads(saved, groups, driver)

    live_progress = engine.progress(live)
    clock = takeover.Clock(saved, live_progress, loads, takeover.stage_of(live))
    counters = [
        {key: new.get(key) for key in own}
        for new, own in zip(saved_groups, live_progress["groups"], strict=True)
    ]
    for group, old, new in zip(groups, live, saved_groups, strict=True):
        notes += takeover.restore_peak(group, old, new, clock, rule)
    options.check(groups, rule)
    notes += clock.warnings(groups) + (passed.overridden(live, groups, rule) if passed else [])
    if notes:
        warnings.warn(f"schuss: {' '.join(dict.fromkeys(notes))}", stacklevel=2)

    def install() -> list[Group]:
        engine.restore(groups, {**clock.progress, **_saved_skips(saved), "groups": counters})
        _keep_reusable(driver.state, sources)
        for load in loads:
            load.install()
        if passed:
            passed.note_load(live, groups, rule)
        return groups

    return install


def _loads(
    saved: Mapping[str, Any], groups: list[Group], driver: StepDriver
) -> tuple[list[_state.Load], dict[Tensor, Mapping[str, Any]]]:
    """A checked load for each parameter that has saved state, and that state by parameter."""
    loads: list[_state.Load] = []
    sources: dict[Tensor, Mapping[str, Any]] = {}
    check_function_state, index = SavedStateCheck(), 0
    for group, saved_group in zip(groups, saved["param_groups"], strict=True):
        for position, (param, key) in enumerate(zip(group["params"], saved_group["params"], strict=True)):
            if entries := saved["state"].get(key):
                name = _groups.parameter_name(group, position, index + position)
                stand_in = driver.stand_in(param, None, group, name)
                codes.refuse_cast_codes(stand_in, entries, saved_group, name)
                own = _own_part(stand_in, entries, name)
                loads.append(_state.Load(stand_in, own, saved_group, name))
                check_function_state(stand_in, own, loads[-1].step, name)
                sources[param] = entries
        index += len(group["params"])
    return loads, sources


def plain(saved: Mapping[str, Any], live: list[Group], driver: StepDriver) -> dict[str, Any]:
    """A state dict of the live groups, with fp32 state and no masters. Tensors leave the GPU one by one."""
    state, groups = {}, []
    for group, saved_group in zip(live, saved["param_groups"], strict=True):
        wide = {**group, "state_dtype": "fp32", "master": "none", "offload": False}
        groups.append(
            {key: value for key, value in codes.unlocked(saved_group).items() if key not in options.STORAGE}
        )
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
        if is_dtensor(entries[key]):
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
    if not is_dtensor(param) or not any(hasattr(cut, "split_factor") for cut in param.placements):
        return entries
    from schuss._checkpoint.entries import reorder_lines, shard_of

    return reorder_lines(entries, shard_of(param), group, rule, to_rank_order=False)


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
        if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
            raise ValueError(
                f"the state dict has the format version {version!r}, but this schuss reads 1 to "
                f"{FORMAT_VERSION}. Install the release that saved it, or a later one."
            )


def _own_part(stand_in: StandIn, entries: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    if stand_in.shard is None and not any(map(is_dtensor, entries.values())):
        return entries
    from schuss._checkpoint.entries import own_part

    return own_part(stand_in, entries, name)
