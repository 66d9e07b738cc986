"""Ranks that hold different ideas of a step would wait for each other for ever. This tells them so first."""

import hashlib
from itertools import zip_longest
from typing import Any

import torch.distributed as dist

from schuss._distributed.collectives import Axis
from schuss._distributed.layout import Layout
from schuss._local import Group, dtype_name

# What decides when a step's figures are exchanged, and what is made of them.
_SHARED = ("skip_nonfinite", "skip_sigma", "skip_window", "loss_scale", "metrics_every")
_CLIPS = ("max_grad_norm", "max_grad_norm_ratio", "max_grad_value")
_FORMATS = ("master", "state_dtype", "reduce_grads")


def _options(groups: list[Group]) -> list[str]:
    def stated(key: str) -> Any:
        return next((group[key] for group in groups if group.get(key) is not None), None)

    clips = [f"{'a' if stated(key) else 'no'} '{key}'" for key in _CLIPS]
    return [*clips, *(f"'{key}' at {stated(key)!r}" for key in _SHARED)]


def _parameters(layout: Layout, groups: list[Group], rule: str, axis: Axis) -> list[str]:
    lines = []
    for member in layout.members.values():
        param, group = member.param, groups[member.group]
        if member.place is None or axis not in member.spans:
            lines.append("a parameter that they do not share")
            continue
        formats = "".join(f", {key}={group[key]!r}" for key in _FORMATS if key in group)
        lines.append(
            f"{member.name} ({'trainable' if param.requires_grad else 'frozen'} {dtype_name(param)} of shape "
            f"{tuple(param.shape)}, placed {member.place.placements}, {group.get('rule', rule)}{formats})"
        )
    return lines


def _exchange(own: Any, axis: Axis) -> list[Any]:
    everyone = [None] * axis.size
    dist.all_gather_object(everyone, own, axis.group)
    return everyone


def _difference(lines: list[str], axis: Axis) -> str | None:
    digests = _exchange(hashlib.sha256("\n".join(lines).encode()).digest(), axis)
    other = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    if other is None:
        return None
    told = _exchange(lines if axis.rank in (0, other) else None, axis)
    pairs = zip_longest(told[0], told[other], fillvalue="no further parameter")
    first, second = next(pair for pair in pairs if pair[0] != pair[1])
    return f"rank {axis.members[0]} has {first} where rank {axis.members[other]} has {second}"


def check(layout: Layout, groups: list[Group], rule: str) -> None:
    """Raises on every rank or on none."""
    options = _options(groups)
    found = [
        _difference(
            options + ([] if axis is layout.stages else _parameters(layout, groups, rule, axis)), axis
        )
        for axis in layout.everyone
    ]
    problem = next(filter(None, found), None)
    for axis in layout.everyone if len(layout.everyone) > 1 else ():
        problem = next(filter(None, _exchange(problem, axis)), None)
    if problem:
        raise ValueError(f"the ranks disagree: {problem}. Build the same model and optimizer on each.")
