"""Refuses what would go wrong once a host has put its own copies in the place of the model's parameters.

DeepSpeed does so for 16-bit models, and under ZeRO the copies are flat pieces, stepped one call each.
"""

from torch import Tensor, nn

from schuss import _engine
from schuss._step.driver import Group

# The engine options that need neither whole tensors nor one call of `step` for each update.
_HARMLESS = {
    *("maximize", "master", "seed", "skip_window", "grad_norm_beta", "capturable", "fixed_fields"),
    *("cautious_wd", "corrected_weight_decay", "max_lr_snapshot", "hyperball_eps"),
}
# The options that are of use only with the model's own parameters at hand.
_NEED_THE_MODEL = ("loss_scale", "ema_decay")
_IN_THE_CONFIG = {"max_grad_norm": "gradient_clipping", "schedule": "scheduler", "loss_scale": "fp16"}


def are_parameters(group: Group) -> bool:
    return all(isinstance(param, nn.Parameter) for param in group["params"])


def are_copies(groups: list[Group]) -> bool:
    """For groups that were made of Parameters. It runs at every step, so it only looks at the first ones."""
    return any(type(param) is Tensor for group in groups for param in group["params"][:1])


def check(stepped: list[Group], groups: list[Group], rule: str) -> None:
    """`stepped` are those of the groups that the host shows in this call."""
    are_flat = all([param.ndim for param in group["params"]] in ([], [1]) for group in stepped)
    for group in (*groups, *stepped):
        own = group.get("rule", rule)
        option = next((key for key in _NEED_THE_MODEL if group.get(key)), None)
        if are_flat:
            _check_for_flat_pieces(group, own)
        elif (operations := _engine.rule_traits(own).operations) or option:
            what = f"the rule '{own}'" if operations else f"'{option}'"
            raise ValueError(
                f"{what} needs the model's own parameters, but they were replaced by copies, as DeepSpeed "
                "does in bf16 and fp16. Do without it, or without the copies: schuss keeps master weights."
            )


def _check_for_flat_pieces(group: Group, rule: str) -> None:
    def refusal(what: str, fix: str) -> ValueError:
        return ValueError(
            f"{what} cannot work on the flat pieces that have replaced the parameters, as under DeepSpeed's "
            f"ZeRO. {fix}, or use schuss's own 'shard' or FSDP2 in the place of ZeRO."
        )

    for key, default in _engine.engine_defaults().items():
        value = group.get(key)
        if key in _HARMLESS or not value or value == default or (key, value) == ("state_dtype", "bf16"):
            continue
        theirs = _IN_THE_CONFIG.get(key)
        raise refusal(f"'{key}'", f"Set DeepSpeed's '{theirs}' instead" if theirs else "Leave it out")
    if not _engine.rule_traits(rule).elementwise:
        raise refusal(f"the rule '{rule}'", "Choose an elementwise rule, such as AdamW")
