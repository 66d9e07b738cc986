"""What the dialects' matrix rules share."""

from collections.abc import Mapping

from schuss.dialects._context import Context
from schuss.dialects._section import Options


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
