"""The state dicts of bitsandbytes' AdEMAMix, torch-optimi's StableAdamW and prodigyopt's Prodigy, which lay
their state out in their own ways. Each function changes one group and its parameters' entries in place."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from schuss import _engine
from schuss._step.driver import Group

Members = list[tuple[dict[str, Any], Tensor]]  # each parameter's entries, and the parameter
Converters = Mapping[str, Callable[[Group, Members], None]]


def from_packages(saved: Mapping[str, Any], live: list[Group], rule: str) -> dict[str, Any]:
    """A state dict in our form. bitsandbytes' moments are left to `formats.from_bitsandbytes`."""
    return _converted(saved, live, rule, {"stableadamw": _from_optimi, "prodigy": _from_prodigyopt})


def for_packages(plain: Mapping[str, Any], live: list[Group], rule: str) -> dict[str, Any]:
    """A plain state dict as the package of each group's rule would have saved it."""
    converters = {"ademamix": _for_bitsandbytes, "stableadamw": _for_optimi, "prodigy": _for_prodigyopt}
    return _converted(plain, live, rule, converters)


def _converted(saved: Mapping[str, Any], live: list[Group], rule: str, by_rule: Converters) -> dict[str, Any]:
    state, groups = dict(saved["state"]), list(saved["param_groups"])
    for number, target in enumerate(live):
        if convert := by_rule.get(_engine.rule_traits(target.get("rule", rule)).base):
            group = groups[number] = dict(groups[number])
            params = dict(zip(group["params"], target["params"], strict=True))
            own = {key: dict(state[key]) for key in params if state.get(key)}
            convert(group, [(entries, params[key]) for key, entries in own.items()])
            state |= own
    return {**saved, "state": state, "param_groups": groups}


def _for_bitsandbytes(group: Group, members: Members) -> None:
    for own, _ in members:
        own["state1"] = torch.stack([own.pop("exp_avg"), own.pop("exp_avg_slow")])
        own["state2"], own["step"] = own.pop("exp_avg_sq"), int(own["step"])


def _from_optimi(group: Group, members: Members) -> None:
    if not {"beta1", "beta2", "kahan_sum"} <= group.keys():
        return
    group["betas"] = group.pop("beta1"), group.pop("beta2")
    for key in ("setup", "kahan_sum", "gradient_release"):
        group.pop(key, None)
    for own, _ in members:
        for key in ("eps_sq", "kahan_comp", "mean_square", "group"):
            own.pop(key, None)


def _for_optimi(group: Group, members: Members) -> None:
    """It counts steps per group."""
    group["beta1"], group["beta2"] = group.pop("betas")
    group["step"] = torch.tensor(max((int(own.pop("step")) for own, _ in members), default=0), device="cpu")
    group.update(setup=True, kahan_sum=True, gradient_release=False, foreach=False, triton=False)
    for own, param in members:
        own["eps_sq"] = torch.tensor(group["eps"] ** 2, device="cpu")
        own["kahan_comp"] = None if param.dtype == torch.float32 else torch.zeros_like(own["exp_avg"])


def _from_prodigyopt(group: Group, members: Members) -> None:
    """It keeps `s` and `p0` flat, a single zero for a `p0` of zeros, and no `exp_avg` without momentum."""
    if "d0" not in group:
        return
    for key in ("d_denom", "d_hat"):
        group.pop(key, None)
    for own, param in members:
        for key in ("s", "p0"):
            entry = own.get(key)
            if not isinstance(entry, Tensor) or entry.shape == param.shape:
                continue
            if entry.shape == (param.numel(),):
                own[key] = entry.reshape(param.shape)
            elif key == "p0" and entry.ndim == 0:
                own[key] = entry.expand(param.shape)
        has_no_momentum = isinstance(betas := group.get("betas"), list | tuple) and 0 in betas[:1]
        if has_no_momentum and "exp_avg" not in own and isinstance(own.get("exp_avg_sq"), Tensor):
            own["exp_avg"] = torch.zeros_like(own["exp_avg_sq"])


def _for_prodigyopt(group: Group, members: Members) -> None:
    group.setdefault("fsdp_in_use", False)
    for key in ("d", "d_max"):
        group[key] = group[key] or group["d0"]
    for own, _ in members:
        own.update(s=own["s"].flatten(), p0=own["p0"].flatten(), step=int(own["step"]))
