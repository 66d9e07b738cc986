"""Checks the options in torch's parameter groups."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from schuss import _engine
from schuss._distributed.collectives import is_process_group
from schuss._step.driver import Group
from schuss._step.group_keys import check_rule_choice


def checked(rule: str, options: Mapping[str, Any]) -> Group:
    """The options with each value in its own type. Tensors stay, since schedulers fill them in place."""
    for key, value in options.items():
        if isinstance(value, Tensor) and value.numel() != 1:
            raise ValueError(f"'{key}' is a tensor of shape {tuple(value.shape)}. Pass a single element.")
    sharding = {"shard": True} if is_process_group(options.get("shard")) else {}
    clean = _engine.checked_options({"rule": rule, **options, **sharding})
    options = {**options, "shard": options.get("shard", True)} if clean.get("shard") else options  # implied
    return {key: _like(given, clean.get(key, given)) for key, given in options.items()}


def _like(given: Any, clean: Any) -> Any:
    if isinstance(given, Tensor) or is_process_group(given):
        return given
    if isinstance(given, tuple) and isinstance(clean, list):
        return tuple(map(_like, given, clean))
    return clean


def checked_group(rule: str, group: Group) -> Group:
    """The same for a group, in which keys that the engine does not know belong to the user."""
    rule = str(group.get("rule", rule))
    known = {key: value for key, value in group.items() if key == "rule" or _engine.is_option(rule, str(key))}
    group = {**group, **checked(rule, known)}
    check_rule_choice(group, rule)
    return group


def defaults_for(group: Group, rule: str, defaults: Group) -> Group:
    """What a group inherits. One with another rule takes only the rate, the decay and engine options."""
    own = str(group.get("rule", rule)).lower()
    if own == rule:
        return defaults
    inherited = {"lr", "weight_decay", *_engine.engine_defaults()}
    return {**rule_defaults(own), **{key: value for key, value in defaults.items() if key in inherited}}


def rule_defaults(rule: str) -> Group:
    return {key: tuple(v) if isinstance(v, list) else v for key, v in _engine.rule_defaults(rule).items()}


def drop_repeats(group: Group) -> None:
    """torch only warns about a tensor that is listed twice, and then steps it twice."""
    first: dict[int, int] = {}
    for position, param in enumerate(group["params"]):
        first.setdefault(id(param), position)
    for key in ("params", "param_names"):
        if len(group.get(key, ())) > len(first):
            group[key] = [group[key][position] for position in first.values()]


def is_flattened(param: Tensor) -> bool:
    """Whether it belongs to a FullyShardedDataParallel."""
    return getattr(param, "_fsdp_flattened", False)


def check_matrices(groups: list[Group], rule: str) -> None:
    """Refuses a parameter of the last group whose shape its rule cannot use, without waiting for a step."""
    group = groups[-1]
    if not _engine.is_matrix_rule(group, rule):
        return
    first = sum(len(earlier["params"]) for earlier in groups[:-1])
    for position, param in enumerate(group["params"]):
        if not is_lazy(param):
            _engine.matrix_work(group, rule, param.shape, parameter_name(group, position, first + position))


def members(
    groups: Sequence[Group], chosen: Callable[[Tensor, Group], bool]
) -> list[tuple[Tensor, Group, str]]:
    """The chosen parameters, each with its group and its name."""
    found, first = [], 0
    for group in groups:
        for position, param in enumerate(group["params"]):
            if chosen(param, group):
                found.append((param, group, parameter_name(group, position, first + position)))
        first += len(group["params"])
    return found


def parameter_name(group: Group, position: int, index: int) -> str:
    """A parameter as messages name it; `index` counts through all groups."""
    names = group.get("param_names") or ()
    return f'parameter "{names[position]}"' if len(names) == len(group["params"]) else f"parameter {index}"
