"""State dicts for hosts that list a group's options under each parameter in torch.distributed.checkpoint.

Such a load fails on any key that it asks for and the checkpoint lacks. So that schuss and the host's own
optimizer can resume each other's runs, a save has the keys that torch's Adam asks for, and a load asks only
for what is there. What is left out becomes an empty dict, for which nothing is stored or sought. Any other
dict goes into a tuple, which is stored whole.
"""

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from schuss import _engine
from schuss._checkpoint.formats import scale_name
from schuss._checkpoint.options import CLIPPING, SCHEDULES
from schuss._checkpoint.state import OPTIONAL
from schuss._step.driver import Group

# These come from the host's config at every start.
_NOT_SAVED = (
    "param_names",
    *SCHEDULES,
    *CLIPPING,
    "skip_nonfinite",
    "skip_sigma",
    "skip_window",
    "metrics_every",
)
_OF_TORCH_ADAM = {
    "foreach": None,
    "fused": None,
    "capturable": False,
    "differentiable": False,
    "maximize": False,
}


def for_saving(saved: dict[str, Any]) -> dict[str, Any]:
    """`saved` lists its parameters by position, as does the result."""

    def stored(group: Group) -> Group:
        own = {key: (value,) if isinstance(value, dict) and value else value for key, value in group.items()}
        if _engine.rule_traits(group["rule"]).adam:
            own = {**_OF_TORCH_ADAM, "decoupled_weight_decay": group["rule"] == "adamw", **own}
        return own | {key: {} for key in _NOT_SAVED if key in group}

    return {**saved, "param_groups": list(map(stored, saved["param_groups"]))}


def for_loading(saved: dict[str, Any], metadata: Metadata, prefix: str) -> dict[str, Any]:
    """Room for what the checkpoint has under `prefix`, in the dtypes that it has."""
    stored = metadata.state_dict_metadata
    state, groups = dict(saved["state"]), for_saving(saved)["param_groups"]
    for live, group in zip(saved["param_groups"], groups, strict=True):
        for number, name in zip(live["params"], live["param_names"], strict=True):
            if number in state:
                state[number] = _room(state[number], stored, f"{prefix}.state.{name}.", name)
        where = f"{prefix}.param_groups.{live['param_names'][0]}."
        if f"{where}lr" in stored:  # or else the parameter is missing, which torch is left to report
            group.update({key: {} for key in group if key != "params" and where + key not in stored})
    return {**saved, "state": state, "param_groups": groups}


def without_optional_state(saved: dict[str, Any]) -> dict[str, Any]:
    """For a host that fills a checkpoint's gaps from the live state, whose scales fit only its own codes."""
    state = {key: _without(entries, _optional(entries)) for key, entries in saved["state"].items()}
    return {**saved, "state": state}


def restored(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """A hook for `load_state_dict`, which undoes the forms above."""

    def plain(value: Any) -> Any:
        match value:
            case tuple([dict() as whole]):
                return whole
            case dict():
                return {key: plain(item) for key, item in value.items() if not isinstance(item, dict) or item}
            case list():
                return list(map(plain, value))
        return value

    return {key: plain(value) for key, value in saved.items()}


def _optional(entries: Mapping[str, Any]) -> set[str]:
    return {*OPTIONAL, *map(scale_name, entries)}


def _without(entries: Mapping[str, Any], keys: Container[str]) -> dict[str, Any]:
    return {key: entry for key, entry in entries.items() if key not in keys}


def _room(entries: Mapping[str, Any], stored: Mapping[str, Any], where: str, name: str) -> dict[str, Any]:
    if not any(where + key in stored for key in entries):
        return dict(entries)
    room = _without(entries, {key for key in ("step", *_optional(entries)) if where + key not in stored})
    for key, entry in room.items():
        if where + scale_name(key) in stored and scale_name(key) not in entries:
            raise ValueError(
                f"the checkpoint has the '{key}' of \"{name}\" in 8 bits. Resume it with state_dtype='int8'."
            )
        kept = stored.get(where + key)
        if isinstance(kept, TensorStorageMetadata) and kept.properties.dtype != entry.dtype:
            room[key] = torch.empty_like(entry, dtype=kept.properties.dtype)
    return room
