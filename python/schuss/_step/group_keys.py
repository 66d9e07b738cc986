"""Keys in a parameter group that are options of some rule, but not of the group's own."""

import functools
import warnings
from typing import Any

from schuss import _engine
from schuss._step.driver import Group


@functools.cache
def _foreign_options(rule: str) -> frozenset[str]:
    """Those that a built-in rule has, and this one lacks."""
    if rule.lower() not in _engine.rule_names(with_users=True):  # The step says what is wrong with it.
        return frozenset()
    names = _engine.rule_names()
    keys = {key for name in names for key in _engine.rule_defaults(name)} - {"max_lr"}  # also OneCycleLR's
    return frozenset(key for key in keys if not _engine.is_option(rule, key))


def check_rule_choice(group: Group, rule: str) -> None:
    """The dion package and Keller Jordan's Muon choose a group's rule by keys of their own."""
    rule = str(group.get("rule", rule))
    algorithm = group.get("algorithm")
    if algorithm in _engine.rule_names() and algorithm != rule:
        key, meant = "algorithm", algorithm
    elif "use_muon" in group and bool(group["use_muon"]) != _engine.is_matrix_rule(group, rule):
        key, meant = "use_muon", "muon" if group["use_muon"] else "adamw"
    else:
        return
    raise ValueError(f"'{key}' is {group[key]!r}, but the group's rule is '{rule}'. Set 'rule' to '{meant}'.")


def _momentum_option(group: Group, rule: str, key: str) -> str | None:
    """The group's own option that `key` is another name for."""
    if key not in ("momentum", "mu"):
        return None
    # OneCycleLR and CyclicLR write the same key into every group, and leave `max_momentum` there. A loop
    # that writes `momentum` into every group means Muon's, and not the first beta of the AdamW beside it.
    names = (
        ("momentum", "mu", "betas") if key == "momentum" and "max_momentum" in group else ("momentum", "mu")
    )
    return next((name for name in names if name in group and name not in _foreign_options(rule)), None)


class GroupKeys:
    """Makes `momentum` and `mu` one option, and warns once of each other key that has no effect."""

    def __init__(self, groups: list[Group], rule: str) -> None:
        """It does not warn of the keys that `groups` have already, which a checkpoint may have brought."""
        self._rule = rule
        self._warned = {(own, key) for group in groups for own, key in self._foreign_keys(group)}
        self._momentum: dict[int, Any] = {}  # by the group's id: the value that both names last had
        self.align(groups)

    def _foreign_keys(self, group: Group) -> list[tuple[str, str]]:
        rule = str(group.get("rule", self._rule))
        return [
            (rule, key)
            for key in sorted(_foreign_options(rule).intersection(group))
            if not _engine.is_option(rule, key)
        ]

    def align(self, groups: list[Group]) -> None:
        """For groups that are added, saved or loaded, so that the next write to either name is noticed."""
        for group in groups:
            for rule, key in self._foreign_keys(group):
                if option := _momentum_option(group, rule, key):
                    self._copy_momentum(group, key, option)

    def apply(self, groups: list[Group]) -> None:
        """The same before a step, with the warnings."""
        for number, group in enumerate(groups):
            for rule, key in self._foreign_keys(group):
                if option := _momentum_option(group, rule, key):
                    self._copy_momentum(group, key, option)
                elif (rule, key) not in self._warned:
                    self._warned.add((rule, key))
                    warnings.warn(
                        f"schuss: '{key}' in group {number} has no effect under the rule '{rule}', whose "
                        f"options are {', '.join(_engine.rule_defaults(rule))}.",
                        stacklevel=2,
                    )

    def _copy_momentum(self, group: Group, key: str, option: str) -> None:
        """The name that was set last wins."""
        if option == "betas":
            group[option] = (group[key], *group[option][1:])
        elif self._momentum.get(id(group)) is group[key]:
            group[key] = group[option]
        else:
            group[option] = group[key]
        self._momentum[id(group)] = group[key]
