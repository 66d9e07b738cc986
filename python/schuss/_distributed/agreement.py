"""Ranks that hold different ideas of a step would wait for each other for ever. This tells them so first."""

import hashlib
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from schuss import _engine
from schuss._distributed.collectives import Axis, first_problem
from schuss._distributed.rank_plan import RankPlan
from schuss._step.driver import Group, dtype_name

# What decides when a step's figures are exchanged, and what is made of them.
_SHARED = ("skip_nonfinite", "skip_sigma", "skip_window", "loss_scale", "metrics_every")
_CLIPS = ("max_grad_norm", "max_grad_norm_ratio", "max_grad_value")
_PER_GROUP = (
    *("master", "state_dtype", "reduce_grads", "offload", "in_backward"),
    *("caution", "hyperball", "ema_decay"),
)


def _options(groups: list[Group]) -> list[str]:
    def stated(key: str) -> Any:
        return next((group[key] for group in groups if group.get(key) is not None), None)

    clips = [f"{'a' if stated(key) else 'no'} '{key}'" for key in _CLIPS]
    return [*clips, *(f"'{key}' at {stated(key)!r}" for key in _SHARED)]


def _rule_name(rule: str) -> str:
    digest = _engine.rule_digest(rule)
    return f"{rule} with the digest {digest}" if digest else rule


def _matrix_options(group: Group, rule: str) -> list[str]:
    """The owner applies its own to every rank's part, and they decide who that is."""
    rule, free = group.get("rule", rule), {"rule", "lr", "weight_decay", *_engine.engine_defaults()}
    return sorted(key for key in map(str, group) if key not in free and _engine.is_option(rule, key))


def _parameters(plan: RankPlan, groups: list[Group], rule: str, axis: Axis) -> list[str]:
    lines, owners = [], []
    for placed in plan.parameters.values():
        param, group = placed.param, groups[placed.group]
        if axis not in placed.spans:
            lines.append("a parameter that they do not share")
            continue
        formats = "".join(f", {key}={group[key]!r}" for key in _PER_GROUP if key in group)
        where = f"placed {placed.local_shard.placements}" if placed.local_shard else "copied"
        shape = placed.local_shard.whole if placed.local_shard else param.shape
        lines.append(
            f"{placed.name} ({'trainable' if param.requires_grad else 'frozen'} {dtype_name(param)} of shape "
            f"{tuple(shape)}, {where}, {_rule_name(group.get('rule', rule))}{formats})"
        )
        if placed.courier:
            lines += [f"{key}={group[key]!r} for {placed.name}" for key in _matrix_options(group, rule)]
            owners.append(f"its rank {placed.owner} as the owner of {placed.name}")
    return lines + owners


def _difference(lines: list[str], axis: Axis) -> str | None:
    digests = axis.exchange(hashlib.sha256("\n".join(lines).encode()).digest())
    other = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    if other is None:
        return None
    told = axis.exchange(lines if axis.rank in (0, other) else None)
    pairs = zip_longest(told[0], told[other], fillvalue="no further parameter")
    first, second = next(pair for pair in pairs if pair[0] != pair[1])
    return f"rank {axis.ranks[0]} has {first} where rank {axis.ranks[other]} has {second}"


def check(plan: RankPlan, groups: list[Group], rule: str, axes: Sequence[Axis]) -> None:
    """Raises on every rank of `axes` or on none."""
    options = _options(groups)
    found = [
        _difference(options + ([] if axis is plan.stages else _parameters(plan, groups, rule, axis)), axis)
        for axis in axes
    ]
    problem = first_problem(next(filter(None, found), None), axes if len(found) > 1 else ())
    if problem:
        raise ValueError(f"the ranks disagree: {problem}. Build the same model and optimizer on each.")
