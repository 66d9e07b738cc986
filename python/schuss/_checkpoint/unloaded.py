"""Tells state that `dcp.load` has read from state that it has passed over.

It reads into the tensors that `get_optimizer_state_dict` hands out, which are the live ones. With
`allow_partial_load` it skips what the checkpoint lacks, so the dict that comes back seems complete. A
tensor's version counter shows whether anything was written to it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from schuss._checkpoint.state import MODIFIER_STATE, OPTIONAL
from schuss._distributed.dtensors import local_tensor


class _HandedOut(NamedTuple):
    version: int
    step: float  # of its parameter


_HANDED_OUT = WeakIdKeyDictionary()  # by tensor


def remember(state: Mapping[Any, Mapping[str, Any]]) -> None:
    for entries in state.values():
        step = float(entries.get("step", 0))
        for entry in entries.values():
            # Nothing is read into an empty shard, and an inference tensor counts no writes.
            if isinstance(entry, Tensor) and local_tensor(entry).numel() and not entry.is_inference():
                _HANDED_OUT[entry] = _HandedOut(local_tensor(entry)._version, step)


def without_unloaded(saved: dict[str, Any]) -> dict[str, Any]:
    """What the checkpoint really held. torch's dicts are those that list the state by name."""
    state = saved.get("state")
    if not isinstance(state, Mapping):
        return saved
    named = {name: own for name, own in state.items() if isinstance(name, str) and isinstance(own, Mapping)}
    return {**saved, "state": {**state, **{name: _loaded(own, name) for name, own in named.items()}}}


def _loaded(entries: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    records = {key: _HANDED_OUT.get(entry) for key, entry in entries.items() if isinstance(entry, Tensor)}
    unloaded = {
        key: record
        for key, record in records.items()
        if record and record.version == local_tensor(entries[key])._version
    }
    if not unloaded or "step" not in entries:
        return entries
    step = float(entries["step"])
    if "step" in unloaded or step == next(iter(unloaded.values())).step:
        # No other run's count has arrived. One that keeps none, as torch's SGD, may have filled the rest.
        written = any(record and key not in unloaded for key, record in records.items())
        is_uncounted = "step" in unloaded and step == 0 and written
        lacking = {key for key in MODIFIER_STATE if written and key in unloaded}
        lacking |= {"step"} if is_uncounted else set()
        return {key: entry for key, entry in entries.items() if key not in lacking}
    optional = {"step", *OPTIONAL}
    if not records.keys() - unloaded.keys() - optional and (lacking := unloaded.keys() - optional):
        raise ValueError(
            f"the checkpoint has a 'step' for \"{name}\", but '{min(lacking)}' was never loaded. "
            "Load it into the rule that saved it."
        )
    return {key: entry for key, entry in entries.items() if key not in unloaded}
