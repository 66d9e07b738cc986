"""Keeps 8-bit codes from being taken for numbers. torch's loaders cast them, and pass over their scales."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from schuss import _engine
from schuss._checkpoint.formats import scale_name
from schuss._distributed.dtensors import local_tensor
from schuss._step.driver import Group, StandIn, dtype_name

_NOTE = "This state is 8-bit. An optimizer that is not from schuss needs plain_state_dict()."
_LEAST_CODED = 4096  # a smaller tensor is never stored in 8 bits
_VERSIONS = WeakIdKeyDictionary()  # each large state tensor's version counter at the last `state_dict()`


def coded_keys(entries: Mapping[str, Any]) -> list[str]:
    return [
        key
        for key, entry in entries.items()
        if getattr(entry, "dtype", None) == torch.uint8 and scale_name(key) in entries
    ]


def locked(group: Group) -> Group:
    """A saved group on which any other optimizer raises at its first step, before it writes a weight.

    They all compute with 'weight_decay'. A new or renamed key would not do: torch's SGD starts a missing
    buffer afresh, and torch.distributed.checkpoint would look for that key in older checkpoints.
    """
    return {**group, "weight_decay": (group.get("weight_decay", 0.0), _NOTE)}


def unlocked(group: Group) -> Group:
    match group.get("weight_decay"):
        case [decay, str()]:
            return {**group, "weight_decay": decay}
    return group


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else local_tensor(tensor)._version


def remember_versions(states: Iterable[Mapping[str, Any]]) -> None:
    for entries in states:
        for entry in entries.values():
            if isinstance(entry, Tensor) and entry.numel() >= _LEAST_CODED and entry.is_floating_point():
                _VERSIONS[entry] = _version(entry)


def refuse_cast_codes(stand_in: StandIn, entries: Mapping[str, Any], saved_group: Group, name: str) -> None:
    """torch.distributed.checkpoint reads into the live state, and only the keys that the live groups have.
    So unless they have 'state_dtype', nothing but the values shows that they were codes."""
    if saved_group.get("state_dtype", "int8") != "int8":
        return
    live = stand_in.driver.state.get(stand_in.param, {})
    for spec in stand_in.specs():
        entry = entries.get(spec.name)
        if entry is not live.get(spec.name) or not isinstance(entry, Tensor) or entry not in _VERSIONS:
            continue
        if _VERSIONS[entry] != _version(entry) and _are_codes(stand_in.unwrap(entry)):
            raise ValueError(
                f"the saved '{spec.name}' of {name} holds 8-bit codes, read into {dtype_name(entry)} state. "
                "Load with the 'state_dtype' that saved it, or use schuss.save_checkpoint, which converts."
            )


def _are_codes(values: Tensor) -> bool:
    """They are bytes, and each block that is not zero reaches one of its two highest codes."""
    if values.numel() == 0:
        return False
    rows = values.reshape(-1, values.shape[-1])[:, : _engine.BLOCK]
    if not rows.equal(rows.round().clamp(0, 255)):
        return False
    tops = rows.remainder(128).amax(1)
    return bool(tops.any() and ((tops >= 126) | (tops == 0)).all())
