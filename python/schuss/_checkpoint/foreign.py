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

# torch's names for Adafactor's options and state, and the dimension of size 1 that its factors keep.
_TORCH_OPTIONS = {"beta2_decay": "decay_rate", "d": "clip_threshold"}
_TORCH_FACTORS = (("row_var", "exp_avg_sq_row", -1), ("col_var", "exp_avg_sq_col", -2))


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
        traits = _engine.rule_traits(target.get("rule", rule))
        rewordings = {"lamb": _lamb, "adafactor": _adafactor, "sophiag": _sophia, "soap": _soap}
        if reword := rewordings.get(traits.projected or traits.base):
            try:
                reword(group, states)
            except ValueError as error:
                raise ValueError(f"group {number} of the state dict: {error}") from None
        if traits.projected:
            for key, param in zip(group["params"], target["params"], strict=True):
                _galore(state.get(key) or {}, param)
    return {**saved, "state": state, "param_groups": groups}


def with_torch_names(saved: dict[str, Any]) -> dict[str, Any]:
    """Adds what torch's Adafactor looks for to each group with `torch_form`. The tensors are views."""
    state, groups = dict(saved["state"]), list(saved["param_groups"])
    for number, group in enumerate(groups):
        if not group.get("torch_form"):
            continue
        options = {theirs: group[ours] for theirs, ours in _TORCH_OPTIONS.items()}
        groups[number] = {"maximize": False, "foreach": None, **group, **options}
        for key in state.keys() & set(group["params"]):
            own = state[key] = dict(state[key])
            own |= {theirs: own[ours].unsqueeze(kept) for theirs, ours, kept in _TORCH_FACTORS if ours in own}
            if "exp_avg_sq" in own:
                own["variance"] = own["exp_avg_sq"]
    return {**saved, "state": state, "param_groups": groups}


def without_torch_names(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Undoes `with_torch_names`, for a state dict that no torch optimizer has trained on since."""
    names = {*_TORCH_OPTIONS, "variance", *(theirs for theirs, _, _ in _TORCH_FACTORS)}

    def without(entries: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in entries.items() if key not in names}

    state, groups = dict(saved["state"]), list(saved["param_groups"])
    for number, group in enumerate(groups):
        if group.get("torch_form") is True:
            groups[number] = without(group)
            state |= {key: without(state[key]) for key in group["params"] if state.get(key)}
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
    # Our own 'caution' masks after the trust ratio, and timm's before it.
    for key in ("caution", "decoupled_decay") if "always_adapt" in group else ("decoupled_decay",):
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
        **{ours: group.pop(theirs) for theirs, ours in _TORCH_OPTIONS.items()},
        eps=torch_adafactor_eps(group["eps"]),
        beta1=None,
        scale_parameter=True,
        relative_step=True,
        warmup_init=False,
    )
    for own in states:
        if "variance" in own:
            own["exp_avg_sq"] = own.pop("variance")
        for theirs, ours, kept in _TORCH_FACTORS:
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
        own["started"] = torch.ones((), dtype=torch.float32, device="cpu")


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
        side = "left" if getattr(projector, "proj_type", None) in left else "right"
        own[f"projector_{side}"] = vectors
