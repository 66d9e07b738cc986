"""Which value an option has after a load, the saved or the live one. docs/checkpoints.md has the table."""

import copy
import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from schuss import _engine
from schuss._checkpoint.match_parameters import WHOLE_RUN
from schuss._checkpoint.state import is_number
from schuss._step import groups as _groups
from schuss._step.driver import Group

CLIPPING = ("max_grad_norm", "max_grad_norm_ratio", "max_grad_value")
SHARDING = ("shard", "reduce_grads")
STORAGE = ("master", "state_dtype", "offload")
SCHEDULES = ("schedule", "weight_decay_schedule", "clip_schedule", "momentum_schedule", "beta2_schedule")
# What torch's schedulers add to a group.
SCHEDULER_KEYS = frozenset(("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum"))

# These describe the run that loads, not the one that saved.
_ALWAYS_LIVE = (
    *("params", "param_names", "rule", "fixed_fields", *SCHEDULES, *STORAGE, *SHARDING),
    *("main_grad", "capturable", "in_backward"),
)


def merge(live: Group, saved: Group, rule: str) -> Group:
    """Saved options replace live ones. A key that the checkpoint lacks keeps its live value."""
    fixed = {*_ALWAYS_LIVE, *live.get("fixed_fields", ()), *WHOLE_RUN}
    if live.get("rule", rule) == "adamw":
        fixed.add("decoupled_weight_decay")
    if "lr" in fixed and live.get("max_lr_snapshot") is not None:
        fixed.add("max_lr_snapshot")
    return {**live, **{key: copy.deepcopy(value) for key, value in saved.items() if key not in fixed}}


def check(groups: Sequence[Group], rule: str) -> None:
    for number, group in enumerate(groups):
        try:
            _engine.is_matrix_rule({**group, "lr": _rate(group["lr"])}, rule)  # for its checks
        except ValueError as error:
            raise ValueError(f"group {number} of the state dict: {error}") from None


def _rate(lr: Any) -> Any:
    """The engine looks into a tensor only at a step, which would be too late."""
    if not isinstance(lr, Tensor):
        return lr
    if not is_number(lr):
        raise ValueError(f"'lr' is a tensor of shape {tuple(lr.shape)} on {lr.device}. Save one number.")
    return lr.item()


def peak_rate(group: Group) -> Any:
    """A torch scheduler rewrites 'lr' and keeps the user's in 'initial_lr'. OneCycleLR has its own peak."""
    return (
        group["max_lr" if _has_cycle(group) else "initial_lr"] if "initial_lr" in group else group.get("lr")
    )


def _has_cycle(group: Group) -> bool:
    """StableAdamW has a 'max_lr' of its own."""
    return "max_lr" in group and ("min_lr" in group or "decouple_lr" not in group)


def cycled(group: Group) -> tuple[str, ...]:
    """The options beside 'lr' that OneCycleLR or CyclicLR rewrites."""
    return ("betas", "momentum") if "max_momentum" in group else ()


def as_data(value: Any) -> Any:
    """An option in a form that compares by value."""
    if isinstance(value, Tensor):
        return value.item() if is_number(value) else None
    return list(map(as_data, value)) if isinstance(value, list | tuple) else value


def keys_passed(kind: type, arguments: Mapping[str, Any]) -> list[str]:
    """Among a constructor's arguments, one that was left out is the very object that the signature holds."""
    constructors = (vars(base)["__init__"] for base in kind.__mro__ if "__init__" in vars(base))
    defaults = {
        (p.name, id(p.default)) for init in constructors for p in inspect.signature(init).parameters.values()
    }
    return [key for key, value in arguments.items() if (key, id(value)) not in defaults]


class Passed:
    """The options that the user chose, until a load replaces some. Only those are worth a warning."""

    def __init__(self, keys: Collection[str], defaults: Group) -> None:
        """`keys` went to the constructor. A group has chosen what it does not take from `defaults`."""
        self._keys, self._defaults = set(keys), defaults
        self._still_live = True

    def overridden(self, live: Sequence[Group], loaded: Sequence[Group], rule: str) -> list[str]:
        """A warning, if a chosen value is about to be replaced by another."""
        found: dict[str, str] = {}
        for old, new in zip(live, loaded, strict=True) if self._still_live else ():
            inherited = _groups.defaults_for(old, rule, self._defaults)
            for key, (ours, theirs) in _differences(old, new, rule).items():
                if key in self._keys or key not in inherited or ours != as_data(inherited[key]):
                    found.setdefault(key, f"{key}={theirs!r} in place of {ours!r}")
        if not found:
            return []
        changes = ", ".join(found.values())
        return [f"The checkpoint sets {changes}. To keep yours, pass fixed_fields={list(found)}."]

    def note_load(self, live: Sequence[Group], loaded: Sequence[Group], rule: str) -> None:
        self._still_live &= not any(
            _differences(old, new, rule) for old, new in zip(live, loaded, strict=True)
        )


def _differences(live: Group, loaded: Group, rule: str) -> dict[str, tuple[Any, Any]]:
    """Leaves out what merely shows how far the run has come."""
    ignored = {*_ALWAYS_LIVE, *live.get("fixed_fields", ()), *cycled(loaded), "train_mode", "lr"}
    if as_data(live.get("max_lr_snapshot")) == as_data(peak_rate(live)):  # It only repeats 'lr'.
        ignored.add("max_lr_snapshot")
    keys = [key for key in live if key not in ignored and _engine.is_option(live.get("rule", rule), str(key))]
    pairs = {key: (as_data(live[key]), as_data(loaded[key])) for key in keys}
    if "lr" not in live.get("fixed_fields", ()) and _has_cycle(live) == _has_cycle(loaded):
        pairs = {"lr": (as_data(peak_rate(live)), as_data(peak_rate(loaded))), **pairs}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
