"""Recognises the groups of a state dict that another rule saved, and keeps only what the live rule can use.

A group that names its rule is taken at its word. torch's optimizers and the classes that replace them save no
name, and several rules keep the same state, so for those the options have to tell.
"""

import collections
import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from schuss import _engine
from schuss._checkpoint.formats import is_bitsandbytes, scale_name
from schuss._checkpoint.match_parameters import WHOLE_RUN
from schuss._checkpoint.options import SCHEDULER_KEYS
from schuss._checkpoint.state import OPTIONAL
from schuss._step.driver import Group


def without_other_rules(
    saved: dict[str, Any], live: list[Group], rule: str
) -> tuple[dict[str, Any], list[str]]:
    """The state dict less the options of any group that another rule saved, and less the state that only
    that rule has a use for. The second result is a warning of that."""
    state, groups, warnings = dict(saved["state"]), [], []
    for number, (group, target) in enumerate(zip(saved["param_groups"], live, strict=True)):
        own = target.get("rule", rule)
        if not _is_of_another_rule(group, target, own, state):
            groups.append(group)
            continue
        groups.append({key: group[key] for key in ("params", "step", *WHOLE_RUN) if key in group})
        for key, param in zip(group["params"], target["params"], strict=True):
            if state.get(key):
                unused = _unused(state[key], param, target, own)
                state[key] = {name: entry for name, entry in state[key].items() if name not in unused}
        warnings.append(
            f"Group {number} of the state dict was saved by another rule than '{own}'. It keeps its live "
            f"options, and takes only the state that '{own}' has under the same names."
        )
    return {**saved, "state": state, "param_groups": groups}, warnings[:1]


def _is_of_another_rule(saved: Group, live: Group, rule: str, state: Mapping[Any, Any]) -> bool:
    name = saved.get("rule")
    if not isinstance(name, str):
        return _has_options_of_another_rule(saved, live, rule, state)
    if name.lower() not in _engine.rule_names(with_users=True):
        raise ValueError(
            f"the state dict was saved under the rule {name!r}, which is not registered. A checkpoint holds "
            "a rule's name and not its code, so import the module that defines it before loading."
        )
    return _engine.rule_traits(name).base != _engine.rule_traits(rule).base


def _has_options_of_another_rule(saved: Group, live: Group, rule: str, state: Mapping[Any, Any]) -> bool:
    """Two classes of one rule may differ in an option such as 'eps'. So it takes an option that only one
    other rule has, or any other rule's option beside state that the live rule has no use for."""
    own, rules = _options_of(rule), _rules_by_option()
    foreign = {key for key in saved if rules[key] and key not in own and key not in live} - SCHEDULER_KEYS
    if "t_alpha" in saved and saved.get("alpha") == 0:  # bitsandbytes' Adam has AdEMAMix's keys too
        foreign -= {"alpha", "t_alpha", "t_beta3"}
    if not foreign or any(rules[key] == 1 for key in own & saved.keys()):
        return False
    pairs = zip(saved["params"], live["params"], strict=True)
    return any(rules[key] == 1 for key in foreign) or any(
        _unused(state[key], param, live, rule) for key, param in pairs if state.get(key)
    )


def _options_of(rule: str) -> frozenset[str]:
    return frozenset(_engine.rule_defaults(rule).keys() - _engine.engine_defaults().keys())


@functools.cache
def _rules_by_option() -> collections.Counter[str]:
    """How many of the built-in rules have each option."""
    return collections.Counter(key for keys in set(map(_options_of, _engine.rule_names())) for key in keys)


def _unused(entries: Mapping[str, Any], param: Tensor, group: Group, rule: str) -> set[str]:
    if is_bitsandbytes(entries):
        return set()
    names = [spec.name for spec in _engine.state_specs(group, rule, "float32", param.shape)]
    known = {"step", *OPTIONAL, *names, *map(scale_name, names)}
    return {key for key, entry in entries.items() if key not in known and isinstance(entry, Tensor)}
