"""A load in two parts, so that all ranks can refuse one before any of them has changed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from schuss import _engine
from schuss._checkpoint import match_parameters, state_dicts
from schuss._step import graphs
from schuss._step.driver import Group
from schuss._step.group_keys import GroupKeys
from schuss._step.modifier_checks import ModifierChecks

if TYPE_CHECKING:
    from schuss._step.optimizer import Optimizer

Install = Callable[[], list[Group]]  # replaces the state, and returns the new groups


def prepare(optimizer: Optimizer, state_dict: dict[str, Any], names: Sequence[str] | None = None) -> Install:
    """Checks a state dict against the optimizer, and changes nothing."""
    optimizer._weights.refuse_while_averaged("load")
    state_dict = dict(state_dict)
    for before in optimizer._optimizer_load_state_dict_pre_hooks.values():
        state_dict = before(optimizer, state_dict) or state_dict
    if optimizer._holds_copies() or not optimizer._recipe_groups:
        return _checked(
            optimizer, state_dict, names, () if optimizer._holds_copies() else optimizer._registered
        )
    live = optimizer.param_groups
    try:
        commit = optimizer._recipe_groups.as_saved(optimizer, state_dict)
        groups = optimizer.param_groups
        registered = optimizer._recipe_groups.registered(groups)
        install = _checked(optimizer, state_dict, None if commit else names, registered)
    finally:
        optimizer.param_groups = live

    def install_as_saved() -> list[Group]:
        loaded = install()
        optimizer.param_groups = groups
        if commit:
            commit()
        return loaded

    return install_as_saved


def _checked(
    optimizer: Optimizer,
    state_dict: dict[str, Any],
    names: Sequence[str] | None,
    registered: Sequence[Tensor | None],
) -> Install:
    state_dict = match_parameters.regroup(state_dict, optimizer.param_groups, names, registered)
    if optimizer._captured:
        optimizer._captured.check_load(optimizer.param_groups, state_dict["param_groups"])
    return state_dicts.loader(
        state_dict, optimizer.param_groups, optimizer._driver(), optimizer._engine, optimizer._passed
    )


def apply(optimizer: Optimizer, install: Install) -> None:
    with _engine.Uninterrupted():
        loaded = install()
        graphs.keep_tensor_rates(optimizer.param_groups, loaded)
        optimizer.param_groups = optimizer._all_groups = loaded
        if optimizer._captured:
            optimizer._captured.restore(optimizer.state)
        optimizer._hooks.reset()
        optimizer._modifier_checks = ModifierChecks()
        optimizer._consolidated = None
        optimizer._group_keys = GroupKeys(optimizer.param_groups, optimizer._rule)
        optimizer._hooks.claim(optimizer)
        optimizer._driver().after_load()
    for after in optimizer._optimizer_load_state_dict_post_hooks.values():
        after(optimizer)
