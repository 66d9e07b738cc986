"""What the dialects' matrix rules share."""

from collections.abc import Mapping

from schuss.dialects._context import Context
from schuss.dialects._section import Options

FIXED_RATE: Options = {"relative_step": False, "scale_parameter": False}  # As trainers run Adafactor.


def galore(rule: str, inner: Options, context: Context) -> Options:
    """GaLore's classes step the parameters that they do not project with the same inner rule."""
    if rule == "galore_adafactor":
        return {"rule": rule, **inner, "fallback": {"rule": "adafactor", **inner}}
    adam = context.like(inner)
    order = {"eps_before_correction": rule == "galore_adamw", "decay_after_update": True}
    return {"rule": rule, **adam, "fallback": adam | order}


def moonlight_muon(adam: Options, context: Context) -> Options:
    """Moonlight's Muon, which several codebases have copied, with its own AdamW for the other parameters."""
    fallback = context.like(adam) | {"eps_before_correction": True}
    return {"rule": "muon", "momentum_sum": True, "adjust_lr_fn": "match_rms_adamw", "fallback": fallback}


def split(rule: Options, selector: Options | None, context: Context) -> list[Options]:
    """Entries that put a codebase's own choice of parameters in the place of the hidden matrices.

    Without a selector, the rule takes every parameter.
    """
    if str(context.keywords.get("rule") or rule["rule"]).lower() != rule["rule"]:
        return []  # The choice belongs to the rule that the keyword replaces.
    if selector is None:
        return [{"rule": rule["rule"]}]
    fallback = context.keywords.get("fallback", rule["fallback"])
    other = fallback.get("rule") if isinstance(fallback, Mapping) else None
    rest = {"any": selector["not"]} if selector.keys() == {"not"} else {"not": selector}
    return [selector | {"rule": rule["rule"]}, rest | {"rule": other or "adamw"}]
