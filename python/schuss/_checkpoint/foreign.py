"""Rewords the state dicts of other packages, where their keys are not ours. Whatever is malformed passes
through, for the loader to refuse."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from schuss import _engine
from schuss._step import groups as _groups
from schuss._step.driver import Group

States = list[dict[str, Any]]


def translate(saved: Mapping[str, Any], live: list[Group], rule: str) -> dict[str, Any]:
    """A state dict in our words that shares its tensors with `saved`, which is left as it is."""
    state = {key: dict(own) if isinstance(own, Mapping) else own for key, own in saved["state"].items()}
    groups = [dict(group) for group in saved["param_groups"]]
    for number, (group, target) in enumerate(zip(groups, live, strict=True)):
        states = [state[key] for key in group["params"] if isinstance(state.get(key), dict)]
        for own in states:
            # transformers' Adafactor and OLMo-core's Lion save these and never read them back.
            own.pop("RMS", None)
            own.pop("step_factor", None)
        # A rule goes by many names, so it is known here by an option that only it has.
        rewordings = {"use_nvlamb": _lamb, "torch_form": _adafactor, "rho": _sophia, "shampoo_beta": _soap}
        for option, reword in rewordings.items():
            if _engine.is_option(target.get("rule", rule), option):
                try:
                    reword(group, states)
                except ValueError as error:
                    raise ValueError(f"group {number} of the state dict: {error}") from None
        if _engine.is_option(target.get("rule", rule), "proj_type"):
            for key, param in zip(group["params"], target["params"], strict=True):
                _galore(state.get(key) or {}, param)
    return {**saved, "state": state, "param_groups": groups}


def torch_adafactor_eps(eps: Any) -> Any:
    """torch's None stands for the precision of its arithmetic, and ours is always fp32."""
    if isinstance(eps, tuple | list) and len(eps) == 2 and eps[0] is None:
        return _groups.rule_defaults("torch.adafactor")["eps"][0], eps[1]
    return eps


def _take_flag(group: Group, key: str) -> bool:
    flag = group.pop(key, None)
    if not isinstance(flag, int | None):
        raise ValueError(f"'{key}' is {flag!r}, but must be true or false.")
    return bool(flag)


def _lamb(group: Group, states: States) -> None:
    for key in ("caution", "decoupled_decay"):
        if _take_flag(group, key):
            raise ValueError(f"timm's '{key}' is set, which LAMB here lacks. Resume with timm's Lamb.")
    if "always_adapt" in group:
        group["use_nvlamb"] = group.pop("always_adapt")
    if "trust_clip" in group:
        group["max_coeff"] = 1.0 if _take_flag(group, "trust_clip") else None
    limit = group.get("max_grad_norm")
    if isinstance(limit, int | float) and limit == 0:  # DeepSpeed's way to leave clipping to the caller
        del group["max_grad_norm"]


def _adafactor(group: Group, states: States) -> None:
    if "clip_threshold" in group:
        group.setdefault("torch_form", False)
    if not {"beta2_decay", "d", "eps"} <= group.keys():
        return
    group.update(
        torch_form=True,
        decay_rate=group.pop("beta2_decay"),
        clip_threshold=group.pop("d"),
        eps=torch_adafactor_eps(group["eps"]),
        beta1=None,
        scale_parameter=True,
        relative_step=True,
        warmup_init=False,
    )
    for own in states:
        if "variance" in own:
            own["exp_avg_sq"] = own.pop("variance")
        for theirs, ours, kept in (("row_var", "exp_avg_sq_row", -1), ("col_var", "exp_avg_sq_col", -2)):
            if isinstance(own.get(theirs), Tensor) and own[theirs].ndim >= 2:
                own[ours] = own.pop(theirs).squeeze(kept)


def _sophia(group: Group, states: States) -> None:
    """The authors' class starts a missing Hessian from zero."""
    for own in states:
        if "rho" in group and "hessian" not in own and isinstance(own.get("exp_avg"), Tensor):
            own["hessian"] = torch.zeros_like(own["exp_avg"])


def _soap(group: Group, states: States) -> None:
    """The authors' class lists a factor and a basis for each dimension, with [] where it has none."""
    if "max_precondition_dim" in group:
        raise ValueError("pytorch-optimizer's SOAP keeps 'exp_avg' in another basis. Resume with that class.")
    for own in states:
        if not all(isinstance(own.get(key), list) for key in ("GG", "Q")):
            continue
        for key in ("GG", "Q"):
            own |= {f"{key}{i}": side for i, side in enumerate(own.pop(key)) if isinstance(side, Tensor)}
        own.pop("precondition_frequency", None)
        own.pop("shampoo_beta", None)
        own["started"] = torch.ones((), device="cpu")


def _galore(own: dict[str, Any], param: Tensor) -> None:
    """galore-torch has an object with the vectors of one side, or a list with those of both."""
    if not hasattr(own.get("projector"), "ortho_matrix") or param.ndim != 2:
        return
    projector = own.pop("projector")
    vectors = projector.ortho_matrix
    left = ("left", "std" if param.shape[0] < param.shape[1] else "reverse_std")
    if isinstance(vectors, list):
        own.update(zip(("projector_left", "projector_right"), vectors, strict=False))
    else:
        own["projector_left" if getattr(projector, "proj_type", None) in left else "projector_right"] = (
            vectors
        )
