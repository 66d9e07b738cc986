"""Converts the checkpoints of transformers' Trainer, whose optimizer has two groups without names: the
parameters that decay, then the others. Either may be empty."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from schuss import _engine
from schuss._checkpoint import codes, formats
from schuss._checkpoint.match_parameters import WHOLE_RUN
from schuss._step.driver import Group

StockGroups = Sequence[Sequence[tuple[str, Tensor]]]


def with_names(saved: Sequence[Group], stock: StockGroups) -> list[Group]:
    """Names the parameters of saved groups that are the stock Trainer's, so that they fit any groups."""
    if [len(group["params"]) for group in saved] != list(map(len, stock)):
        return list(saved)
    return [
        {"param_names": [name for name, _ in named], **group}
        for group, named in zip(saved, stock, strict=True)
    ]


def in_stock_form(
    saved: Mapping[str, Any], live: Sequence[Group], stock: StockGroups
) -> dict[str, Any] | None:
    """The state dict as the stock Trainer can resume it, or None if its two groups cannot hold the options.
    Nothing is lost: an optimizer of ours goes on from it with the same bits."""
    found = {
        param: (number, key, name)
        for number, (group, saved_group) in enumerate(zip(live, saved["param_groups"], strict=True))
        for param, key, name in zip(group["params"], saved_group["params"], group["param_names"], strict=True)
    }
    if found.keys() != {param for named in stock for _, param in named}:
        return None
    origins = [{found[param][0] for _, param in named} or {0} for named in stock]
    if any(len(origin) > 1 for origin in origins) or any(_engine.is_matrix_rule(g, g["rule"]) for g in live):
        return None
    first = saved["param_groups"][0]
    whole_run = {key: first[key] for key in WHOLE_RUN if key in first}
    state: dict[Any, Any] = {}
    groups = []
    for (number,), named in zip(origins, stock, strict=True):
        keys, names = ([found[param][field] for _, param in named] for field in (1, 2))
        group = _with_scheduled_rate(codes.unlocked(saved["param_groups"][number]), first.get("progress", {}))
        groups.append({**group, **whole_run, "params": keys, "param_names": names})
        state |= {key: _decoded(saved["state"][key], group["rule"]) for key in keys if key in saved["state"]}
    return {**saved, "state": state, "param_groups": groups}


def _with_scheduled_rate(group: Group, progress: Group) -> Group:
    """As a torch scheduler leaves a group: the next step's rate in 'lr', and the peak in 'initial_lr'."""
    if not group.get("schedule") or group["lr"] is None:
        return group
    options = {key: group[key] for key in ("rule", "lr", "schedule")}
    rate = _engine.scheduled_value(options, "lr", progress["updates"], None)
    return {**group, "schedule": None, "initial_lr": group["lr"], "lr": rate}


def _decoded(entries: Mapping[str, Any], rule: str) -> dict[str, Any]:
    """Every 8-bit code stands for a bf16 number, which is encoded again without rounding."""
    decoded = dict(entries)
    for key in codes.coded_keys(entries):
        scales = decoded.pop(formats.scale_name(key))
        decoded[key] = formats.decoded(rule, key, entries[key], scales, torch.bfloat16)
    return decoded


def scheduler_for(groups: Sequence[Group], saved: Mapping[str, Any]) -> dict[str, Any]:
    """A scheduler's state dict for other groups. Trainer's schedulers treat them alike, but for the rate."""
    fitted = dict(saved)
    for key, values in saved.items():
        if key.endswith(("_lrs", "lr_lambdas")) and isinstance(values, list) and len(values) != len(groups):
            fitted[key] = values[:1] * len(groups)
    fitted["_last_lr"] = [group["lr"] for group in groups]
    if "base_lrs" in saved:
        fitted["base_lrs"] = [group.get("initial_lr", group["lr"]) for group in groups]
    return fitted


def go_on_with_schedule(group: Group, saved: Sequence[Group]) -> None:
    """Gives a group the same share of its 'initial_lr' as the saved groups had reached, though it may have
    kept a rate of its own."""
    rates = {old["initial_lr"]: old["lr"] for old in saved if old.get("initial_lr") and old["params"]}
    if rates and (peak := group.get("initial_lr")) is not None:
        group["lr"] = rates.get(peak, peak * rates[max(rates)] / max(rates))
